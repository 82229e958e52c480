//! MSCCL++ execution plans written for the tests. Between them they use every supported operation
//! of both schemas. As in MSCCL++, "packets" are data that carries its own flag and needs no
//! signal.

use serde_json::{Value, json};

/// The rank whose part of a plan is being written. Every block has one channel to each peer, and
/// can address every buffer.
#[derive(Clone, Copy)]
struct PlanRank {
    rank: usize,
    ranks: usize,
}

impl PlanRank {
    fn peers(self) -> impl Iterator<Item = usize> + Clone {
        (0..self.ranks).filter(move |&peer| peer != self.rank)
    }

    fn on_all(self, name: &str) -> Value {
        json!({"name": name, "channel_type": "memory", "channel_ids": Vec::from_iter(0..self.ranks - 1)})
    }

    fn with_each(self, range: impl Fn(usize) -> Value) -> Vec<Value> {
        self.peers().map(range).collect()
    }
}

fn local(buffer: &str, index: usize, size: usize) -> Value {
    json!({"type": buffer, "index": index, "size": size})
}

fn remote(rank: usize, buffer: &str, index: usize, size: usize) -> Value {
    json!({"buffer_id": 3 * rank + "ios".find(buffer).unwrap(), "index": index, "size": size})
}

fn op(name: &str, sources: Vec<Value>, targets: Vec<Value>) -> Value {
    json!({"name": name, "channel_type": "memory", "src_buff": sources, "dst_buff": targets})
}

fn first(head: Value, rest: Vec<Value>) -> Vec<Value> {
    [vec![head], rest].concat()
}

fn shared_by(mut op: Value, index: usize, of: usize) -> Value {
    op["tbg_info"] = json!({"tb_id": index, "tbg_size": of});
    op
}

fn plan(
    collective: &str,
    in_place: bool,
    ranks: usize,
    chunks: [usize; 3],
    blocks_of: impl Fn(PlanRank) -> Vec<Vec<Value>>,
) -> Value {
    let gpu = |rank| {
        let own = PlanRank { rank, ranks };
        let blocks = blocks_of(own);
        let peers: Vec<_> = blocks.iter().flat_map(|_| own.peers()).collect();
        let remote = |id: usize| json!({"rank": id / 3, "type": &"ios"[id % 3..][..1], "access_channel_types": ["memory"]});
        let block = |(id, ops): (usize, &Vec<Value>)| {
            json!({
                "id": id, "ops": ops,
                "channels": [{"channel_type": "memory", "channel_ids": Vec::from_iter(id * (ranks - 1)..(id + 1) * (ranks - 1))}],
                "remote_buffer_refs": [{"access_channel_type": "memory", "remote_buffer_ids": Vec::from_iter(0..3 * ranks)}],
            })
        };
        json!({
            "id": rank, "input_chunks": chunks[0], "output_chunks": chunks[1], "scratch_chunks": chunks[2],
            "channels": [{"channel_type": "memory", "connected_to": peers}],
            "remote_buffers": Vec::from_iter((0..3 * ranks).map(remote)),
            "semaphores": [{"init_value": 0}, {"init_value": 1}],
            "threadblocks": Vec::from_iter(blocks.iter().enumerate().map(block)),
        })
    };
    json!({"name": "ours", "collective": collective, "protocol": "Simple", "inplace": in_place, "gpus": Vec::from_iter((0..ranks).map(gpu))})
}

/// Two-shot on the peers' own tensors, by a group of three blocks over two chunks.
pub fn direct_all_reduce(n: usize) -> Value {
    plan("allreduce", true, n, [2 * n, 2 * n, 0], |own| {
        let all = || {
            first(
                local("i", 2 * own.rank, 2),
                own.with_each(|peer| remote(peer, "i", 2 * own.rank, 2)),
            )
        };
        let block = |id| {
            vec![
                own.on_all("rlxsignal"),
                own.on_all("rlxwait"),
                json!({"name": "nop"}),
                shared_by(op("rres", all(), all()), id, 3),
                own.on_all("signal"),
                own.on_all("wait"),
            ]
        };
        (0..3).map(block).collect()
    })
}

/// Two-shot in packets. Each rank reads its own sum back from the packets that it keeps.
pub fn packet_all_reduce(n: usize) -> Value {
    plan("allreduce", true, n, [n, n, 2 * n], |own @ PlanRank { rank, .. }| {
        let terms = first(local("i", rank, 1), own.with_each(|peer| local("s", peer, 1)));
        let sums =
            first(local("s", n + rank, 1), own.with_each(|peer| remote(peer, "s", n + rank, 1)));
        vec![
            vec![
                op(
                    "ppkt",
                    own.with_each(|peer| local("i", peer, 1)),
                    own.with_each(|peer| remote(peer, "s", rank, 1)),
                ),
                op("upkt", vec![local("s", n, n)], vec![local("o", 0, n)]),
            ],
            vec![op("recspkt", terms, first(local("s", rank, 1), sums))],
        ]
    })
}

/// Out of place: rank 0 sums, and the result goes down the ranks in packets that each reads twice.
pub fn relayed_all_reduce(n: usize) -> Value {
    plan("allreduce", false, n, [1, 1, n + 1], |own @ PlanRank { rank, .. }| {
        let (input, output, sum) = (|| local("i", 0, 1), || local("o", 0, 1), || local("s", n, 1));
        let terms = first(input(), own.with_each(|peer| local("s", peer, 1)));
        let mut steps = match rank {
            0 => vec![op("recpkt", terms, vec![output(), sum()])],
            _ => vec![
                op("ppkt", vec![input()], vec![remote(0, "s", rank, 1)]),
                op("upkt", vec![sum()], vec![output()]),
            ],
        };
        steps.extend(
            (rank + 1 < n).then(|| op("rppkt", vec![sum()], vec![remote(rank + 1, "s", n, 1)])),
        );
        vec![steps]
    })
}

/// An all-reduce on two ranks. They first pass a chunk back and forth, so that each step depends on
/// the peer's step before it.
pub fn ping_pong_all_reduce() -> Value {
    plan("allreduce", false, 2, [2, 2, 5], |PlanRank { rank, .. }| {
        let (one, peer) =
            (|buffer, index| local(buffer, index, 1), |index| remote(1 - rank, "s", index, 1));
        let add =
            |chunk| op("repkt", vec![one("i", chunk), one("s", 3 + chunk)], vec![one("o", chunk)]);
        let pass = |from, to| op("rppkt", vec![one("s", from)], vec![peer(to)]);
        let volleys = match rank {
            0 => vec![op("ppkt", vec![one("i", 0)], vec![peer(0)]), pass(0, 1), pass(1, 2)],
            _ => vec![pass(0, 0), pass(1, 1)],
        };
        let send = op("ppkt", vec![local("i", 0, 2)], vec![remote(1 - rank, "s", 3, 2)]);
        vec![[volleys, vec![send, add(0), add(1)]].concat()]
    })
}

/// Three blocks in a pipeline, tied by semaphores and a barrier: put, sum and send, and copy out.
pub fn pipelined_all_reduce(n: usize) -> Value {
    plan("allreduce", false, n, [n, n, 2 * n], |own @ PlanRank { rank, .. }| {
        let semaphore = |name, id| json!({"name": name, "semaphore_ids": [id]});
        let barrier = || json!({"name": "barrier", "barrier_id": 0, "num_threadblocks": 2});
        let terms = first(local("i", rank, 1), own.with_each(|peer| local("s", peer, 1)));
        let sums =
            first(local("s", n + rank, 1), own.with_each(|peer| remote(peer, "s", n + rank, 1)));
        let put = op(
            "put",
            own.with_each(|peer| local("i", peer, 1)),
            own.with_each(|peer| remote(peer, "s", rank, 1)),
        );
        let bodies = [
            vec![
                semaphore("sem_acquire", 1),
                put,
                own.on_all("signal"),
                own.on_all("wait"),
                semaphore("sem_release", 0),
            ],
            vec![
                semaphore("sem_acquire", 0),
                op("res", terms, sums),
                own.on_all("signal"),
                own.on_all("wait"),
                barrier(),
            ],
            vec![
                barrier(),
                op("copy", vec![local("s", n, n)], vec![local("o", 0, n)]),
                semaphore("sem_release", 1),
            ],
        ];
        let pipeline = |body| {
            vec![
                json!({"name": "pipeline", "iter_context": {"unit_size": 4096, "num_chunks": n}, "ops": body}),
            ]
        };
        bodies.into_iter().map(pipeline).collect()
    })
}

/// An all-gather in place, by `get`.
pub fn all_gather(n: usize) -> Value {
    plan("allgather", true, n, [2, 2 * n, 0], |own| {
        let get = op(
            "get",
            own.with_each(|peer| remote(peer, "i", 0, 2)),
            own.with_each(|peer| local("o", 2 * peer, 2)),
        );
        vec![vec![
            own.on_all("signal"),
            own.on_all("wait"),
            get,
            own.on_all("signal"),
            own.on_all("wait"),
        ]]
    })
}

/// A reduce-scatter in place. It also overwrites an input chunk outside its own shard, and the
/// caller must not see that write.
pub fn reduce_scatter(n: usize) -> Value {
    plan("reducescatter", true, n, [n, 1, 0], |own @ PlanRank { rank, .. }| {
        let other = || local("i", (rank + 1) % n, 1);
        let terms = first(local("i", rank, 1), own.with_each(|peer| remote(peer, "i", rank, 1)));
        let meet = || [own.on_all("signal"), own.on_all("wait")];
        let [sum, spoil] = [
            op("rre", terms, vec![local("o", 0, 1)]),
            op("re", vec![other(), other()], vec![other()]),
        ];
        vec![[&meet()[..], &[sum], &meet(), &[spoil]].concat()]
    })
}

/// A reduce-scatter in packets. To cover `respkt`, odd ranks also send their sum to a scratch chunk
/// that nobody reads.
pub fn packet_reduce_scatter(n: usize) -> Value {
    plan("reducescatter", false, n, [n, 1, n + 1], |own @ PlanRank { rank, .. }| {
        let terms = first(local("i", rank, 1), own.with_each(|peer| local("s", peer, 1)));
        let sum = match rank % 2 {
            0 => op("repkt", terms, vec![local("o", 0, 1)]),
            _ => op("respkt", terms, vec![local("o", 0, 1), remote(rank - 1, "s", n, 1)]),
        };
        vec![vec![
            op(
                "ppkt",
                own.with_each(|peer| local("i", peer, 1)),
                own.with_each(|peer| remote(peer, "s", rank, 1)),
            ),
            sum,
        ]]
    })
}

/// An all-to-all in packets. A group of two blocks sends them, and a group of three unpacks them.
pub fn all_to_all(n: usize) -> Value {
    plan("alltoall", false, n, [n, n, n], |own @ PlanRank { rank, .. }| {
        let sends = [
            op(
                "ppkt",
                own.with_each(|peer| local("i", peer, 1)),
                own.with_each(|peer| remote(peer, "s", rank, 1)),
            ),
            op("cpkt", vec![local("i", rank, 1)], vec![local("s", rank, 1)]),
        ];
        let block = |id| {
            let own_sends =
                sends.iter().filter(|_| id < 2).map(|send| shared_by(send.clone(), id, 2));
            own_sends
                .chain([shared_by(
                    op("upkt", vec![local("s", 0, n)], vec![local("o", 0, n)]),
                    id,
                    3,
                )])
                .collect()
        };
        (0..3).map(block).collect()
    })
}

/// An all-reduce on two ranks in the schema of 2024. Each of five blocks sums two chunks with
/// different operations.
pub fn all_reduce_of_2024() -> Value {
    let gpu = |rank: usize| {
        let block = |id: usize| {
            let (own, other) = (2 * id + rank, 2 * id + 1 - rank);
            let step = |name: &str, fields: &[Value]| {
                let mut step = json!({"name": name, "ctype": "sm", "cnt": 1});
                fields.iter().for_each(|it| {
                    step.as_object_mut().unwrap().extend(it.as_object().unwrap().clone())
                });
                step
            };
            let from = |buffer, chunk| json!({"srcbuff": buffer, "srcoff": chunk});
            let to = |buffer, chunk| json!({"dstbuff": buffer, "dstoff": chunk});
            let and = |chunk| json!({"srcs": [{"buff": "s", "off": chunk}]});
            let read = |chunk| json!({"i_buff": {"src": "i", "dst": "i"}, "i_cids": [{"id": 0, "off": chunk}]});
            let send = |buffer, chunk| json!({"o_buff": {"src": "i", "dst": buffer}, "o_cids": [{"id": 0, "off": chunk}]});
            let meet = || {
                vec![step("signal", &[send("i", 0)]), step("wait", &[read(0)]), step("nop", &[])]
            };
            let (mine, kept) = (from("i", own), to("i", own));
            let parts = match id {
                0 => vec![
                    meet(),
                    vec![step("rrcs", &[mine, read(own), kept, send("i", own)])],
                    meet(),
                ],
                1 => vec![
                    meet(),
                    vec![step("rrc", &[mine, read(own), kept])],
                    meet(),
                    vec![step("get", &[read(other), to("i", other)])],
                    meet(),
                ],
                2 => vec![
                    vec![step("put", &[from("i", other), send("s", other)])],
                    meet(),
                    vec![step("rs", &[mine, and(own), kept, send("i", own)])],
                    meet(),
                ],
                3 => vec![
                    vec![step("put", &[from("i", other), send("s", other)])],
                    meet(),
                    vec![
                        step("re", &[mine.clone(), and(own), kept]),
                        step("put", &[mine, send("s", own)]),
                    ],
                    meet(),
                    vec![step("copy", &[from("s", other), to("i", other)])],
                ],
                _ => vec![vec![
                    step("ppkt", &[from("i", other), send("s", other)]),
                    step("rspkt", &[mine, and(own), kept, send("s", own)]),
                    step("cpkt", &[from("s", other), to("i", other)]),
                ]],
            };
            let channels = ["i", "s"]
                .map(|buffer| json!({"src": "i", "dst": buffer, "ctype": "sm", "cids": [id]}));
            json!({"id": id, "ops": parts.concat(), "channels": channels})
        };
        let channels = ["i", "s"].map(|buffer| json!({"srcbuff": "i", "dstbuff": buffer, "type": "sm", "connectedTo": vec![1 - rank; 5]}));
        json!({"id": rank, "inputChunks": 10, "outputChunks": 0, "scratchChunks": 10, "channels": channels, "threadblocks": Vec::from_iter((0..5).map(block))})
    };
    json!({"name": "ours", "colletive": "allreduce", "protocol": "LL", "inplace": true, "gpus": [gpu(0), gpu(1)]})
}

/// In the form of MSCCL++ 0.5.2 to 0.7.0, where a step lists a local chunk for each channel. Rank r
/// sums chunk r of each half of the tensor: the first by puts and gets, and the second in packets.
pub fn all_reduce_with_lists(n: usize) -> Value {
    let gpu = |rank: usize| {
        let own = PlanRank { rank, ranks: n };
        let list = |buffer: &str, chunk: &dyn Fn(usize) -> usize| {
            own.with_each(|peer| json!({"buff": buffer, "off": chunk(peer)}))
        };
        let cids = |chunk: &dyn Fn(usize) -> usize| {
            let cid = |(id, peer)| json!({"id": id, "off": chunk(peer)});
            Vec::from_iter(own.peers().enumerate().map(cid))
        };
        let ends = |buffer| json!({"src": buffer, "dst": "s"});
        let put = |name: &str, buffer, from: &dyn Fn(usize) -> usize, to: usize| json!({"name": name, "srcs": list(buffer, from), "o_buff": ends(buffer), "o_cids": cids(&|_| to), "cnt": 1});
        let copy = |name: &str,
                    (srcbuff, srcoff): (&str, usize),
                    (dstbuff, dstoff): (&str, usize)| {
            json!({"name": name, "srcbuff": srcbuff, "srcoff": srcoff, "dstbuff": dstbuff, "dstoff": dstoff, "cnt": 1})
        };
        let sum = |name, first: usize, to| {
            let mut step = copy(name, ("i", first + rank), to);
            step["srcs"] = list("s", &|peer| first + peer).into();
            step
        };
        let signal = json!({"name": "signal", "o_buff": ends("i"), "o_cids": cids(&|_| 0)});
        let wait = json!({"name": "wait", "i_buff": ends("i"), "i_cids": cids(&|_| 0)});
        let barrier = json!({"name": "barrier", "barrier_id": 0, "nthread_blocks": 2});
        let get = json!({
            "name": "get", "i_buff": ends("i"), "i_cids": cids(&|peer| peer), "dsts": list("o", &|peer| peer), "cnt": 1,
        });
        let plain = vec![
            put("put", "i", &|peer| peer, rank),
            signal.clone(),
            wait.clone(),
            sum("re", 0, ("s", rank)),
            signal,
            wait,
            get,
            barrier.clone(),
        ];
        let mut in_packets = vec![
            put("ppkt", "i", &|peer| n + peer, n + rank),
            sum("rpkt", n, ("o", n + rank)),
            copy("tpkt", ("o", n + rank), ("s", 2 * n + rank)),
            put("rppkt", "s", &|_| 2 * n + rank, 2 * n + rank),
        ];
        in_packets.extend(own.with_each(|peer| copy("cpkt", ("s", 2 * n + peer), ("o", n + peer))));
        in_packets.extend([barrier, copy("copy", ("s", rank), ("o", rank))]);
        let block = |id: usize, ops| {
            let cids = Vec::from_iter(id * (n - 1)..(id + 1) * (n - 1));
            let channels = ["i", "s"]
                .map(|src| json!({"src": src, "dst": "s", "ctype": "memory", "cids": cids}));
            json!({"id": id, "ops": ops, "channels": channels})
        };
        let peers = Vec::from_iter(own.peers().chain(own.peers()));
        let channels = ["i", "s"].map(
            |src| json!({"srcbuff": src, "dstbuff": "s", "type": "memory", "connectedTo": peers}),
        );
        json!({
            "id": rank, "inputChunks": 2 * n, "outputChunks": 2 * n, "scratchChunks": 3 * n, "channels": channels,
            "threadblocks": [block(0, plain), block(1, in_packets)],
        })
    };
    json!({"name": "ours", "collective": "allreduce", "inplace": false, "gpus": Vec::from_iter((0..n).map(gpu))})
}

pub fn all(ranks: usize) -> Vec<Value> {
    let makers = [
        direct_all_reduce,
        packet_all_reduce,
        relayed_all_reduce,
        pipelined_all_reduce,
        all_gather,
        reduce_scatter,
        packet_reduce_scatter,
        all_to_all,
        all_reduce_with_lists,
    ];
    makers
        .into_iter()
        .map(|make| make(ranks))
        .chain([all_reduce_of_2024(), ping_pong_all_reduce()].into_iter().filter(|_| ranks == 2))
        .collect()
}

pub fn save(plan: &Value) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, plan.to_string()).unwrap();
    file
}

/// The public plans of MSCCL++ in the folder that `TRTAR_PLANS` names, or a skip.
pub fn public() -> Option<Vec<std::path::PathBuf>> {
    let usual = super::native::root().join("../shared/mscclpp-plans");
    let folder = std::env::var_os("TRTAR_PLANS").map_or(usual, Into::into);
    if !folder.exists() {
        super::skip(super::Need::Plans, "needs MSCCL++'s own plans: set TRTAR_PLANS");
        return None;
    }
    let list = |schema| folder.join(schema).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        ["2024-schema", "current-schema", "source-lists"].into_iter().flat_map(list).collect();
    paths.sort();
    Some(paths)
}
