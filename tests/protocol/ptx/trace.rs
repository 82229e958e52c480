//! Finds the memory accesses of PTX, and where each one's address came from.
//!
//! An address is traced back to a pointer in the kernel's argument, through every instruction that
//! could have made it and whatever the control flow. Only constant offsets are added up.

use std::collections::{BTreeMap, HashMap};
use std::mem::offset_of;

use super::abi::{trtar_call_args, trtar_group, trtar_matmul_args};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Base {
    Argument,
    /// The caller's input or output.
    Tensor,
    /// A peer's tensor, by an address in shared memory.
    PeerTensor,
    Lamport,
    Stage,
    PeerControl,
    OwnControl,
    State,
    Report,
}

type Origins = BTreeMap<Base, i64>;

pub struct Instruction<'a> {
    pub text: &'a str,
    pub opcode: &'a str,
    /// Of its address, with their offsets. Empty if it has none, or that came from nowhere.
    pub origins: Origins,
}

impl Instruction<'_> {
    pub fn is(&self, part: &str) -> bool {
        self.opcode.split('.').any(|own| own == part)
    }
}

pub struct Function<'a> {
    pub name: &'a str,
    pub instructions: Vec<Instruction<'a>>,
}

/// Those whose first parameter has a `trtar_call_args`, points to one, or is a `trtar_group`.
pub fn functions(ptx: &str) -> Vec<Function<'_>> {
    fn parse(text: &str) -> Option<Function<'_>> {
        let (head, body) = text.rsplit_once("\n{\n")?;
        let name = head
            .lines()
            .rev()
            .find_map(|line| line.split_once(".entry ").or(line.split_once(".func ")))?
            .1;
        // A function that returns a value declares that before its name.
        let name = name.trim_end_matches('(').rsplit(' ').next()?;
        let others = ["soak_", "chain_step", "trtar_empty", "mark_progress"];
        (!others.iter().any(|other| name.contains(other))).then(|| trace(name, body))
    }
    ptx.split("\n}\n").filter_map(parse).collect()
}

struct Statement<'a> {
    text: &'a str,
    opcode: &'a str,
    operands: Vec<&'a str>,
    address: Option<(&'a str, i64)>,
}

fn statements(body: &str) -> Vec<Statement<'_>> {
    fn parse(text: &str) -> Option<Statement<'_>> {
        let mut words = text
            .split(|c: char| c.is_whitespace() || ",{}".contains(c))
            .filter(|word| !word.is_empty() && !word.starts_with('@'));
        let opcode = words.next().filter(|word| word.starts_with(char::is_lowercase))?;
        let operands: Vec<_> = words.collect();
        let address = operands
            .iter()
            .find_map(|word| word.strip_prefix('[')?.strip_suffix(']'))
            .map(|inside| {
                inside
                    .split_once('+')
                    .map_or((inside, 0), |(base, offset)| (base, offset.parse().unwrap()))
            });
        Some(Statement { text: text.trim(), opcode, operands, address })
    }
    body.lines()
        .flat_map(|line| line.split("//").next().unwrap().split(';'))
        .filter_map(parse)
        .collect()
}

fn trace<'a>(name: &'a str, body: &'a str) -> Function<'a> {
    let statements = statements(body);
    let is_matmul = name.starts_with("trtar_matmul") || name.contains("trtar_matmul_args");
    let group_at = match name {
        "trtar_probe" => 0,
        _ if is_matmul => offset_of!(trtar_matmul_args, call.group) as i64,
        _ => offset_of!(trtar_call_args, group) as i64,
    };
    let parameter = format!("{name}_param_0");
    let mut known: HashMap<&str, Origins> = HashMap::new();
    if name.starts_with("trtar_") {
        known.insert(&parameter, [(Base::Argument, 0)].into());
    }
    let at = |known: &HashMap<&str, Origins>, (register, offset): (&str, i64)| -> Origins {
        known.get(register).into_iter().flatten().map(|(&base, own)| (base, own + offset)).collect()
    };

    let mut grew = true;
    while std::mem::take(&mut grew) {
        for Statement { opcode, operands, address, .. } in &statements {
            let Some(to) = operands.first().filter(|to| to.starts_with("%rd")) else { continue };
            let origins: Origins = match *address {
                Some((from, _)) if from == parameter && !name.starts_with("trtar_") => {
                    [(Base::Argument, 0)].into()
                }
                Some(_) if opcode.starts_with("ld.shared") => [(Base::PeerTensor, 0)].into(),
                Some(from) => at(&known, from)
                    .get(&Base::Argument)
                    .and_then(|&offset| pointer_at(offset, group_at))
                    .map(|base| (base, 0))
                    .into_iter()
                    .collect(),
                None if ["add", "sub", "mad", "mov", "cvta", "selp"]
                    .iter()
                    .any(|op| opcode.starts_with(op)) =>
                {
                    let constant = operands[operands.len() - 1]
                        .parse()
                        .ok()
                        .filter(|_| opcode.starts_with("add"));
                    operands[1..]
                        .iter()
                        .flat_map(|from| at(&known, (from, constant.unwrap_or(0))))
                        .collect()
                }
                None => continue,
            };
            let of_target = known.entry(to).or_default();
            for (base, offset) in origins {
                grew |= !of_target.contains_key(&base);
                of_target.entry(base).or_insert(offset);
            }
        }
    }
    let instruction = |Statement { text, opcode, address, .. }: Statement<'a>| Instruction {
        text,
        opcode,
        origins: address.map(|address| at(&known, address)).unwrap_or_default(),
    };
    Function { name, instructions: statements.into_iter().map(instruction).collect() }
}

fn pointer_at(offset: i64, group_at: i64) -> Option<Base> {
    let Ok(within) = usize::try_from(offset - group_at) else {
        let before_group = offset_of!(trtar_call_args, group) - offset_of!(trtar_call_args, bytes);
        return (offset < group_at - before_group as i64).then_some(Base::Tensor);
    };
    let fields = [
        (offset_of!(trtar_group, timeout_ns), None),
        (offset_of!(trtar_group, report), Some(Base::Report)),
        (offset_of!(trtar_group, stage_place_packets), None),
        (offset_of!(trtar_group, stage), Some(Base::Stage)),
        (offset_of!(trtar_group, controls), Some(Base::PeerControl)),
        (offset_of!(trtar_group, own), Some(Base::OwnControl)),
        (offset_of!(trtar_group, lamport), Some(Base::Lamport)),
        (offset_of!(trtar_group, rank), None),
        (offset_of!(trtar_group, state), Some(Base::State)),
    ];
    fields.into_iter().find(|(start, _)| within >= *start)?.1
}
