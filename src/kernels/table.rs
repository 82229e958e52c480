// The one list of kernels. The build compiles each row as a translation unit of its own, once for
// the GPU and once for the host device, and the crate gets a `Family` of the same name.
//
//     NAME: the C struct that is its argument, the element types, the world sizes,
//         the C++ code, with `T` for the element type, and the headers under cpp/ that define it;
//
// With `Some` world sizes, the code is a collective algorithm (cpp/protocol/collective.h). It gets a
// general kernel, and one specialised for each size. With `None`, it is a plain function.
kernels! {
    ONESHOT: trtar_call_args, FLOATS, Some(ALL_SIZES),
        "DirectTwoShot<T, OneShot<T>>" in "algorithms/oneshot.h" "algorithms/direct.h";
    TWOSHOT: trtar_call_args, FLOATS, Some(ALL_SIZES),
        "DirectTwoShot<T, TwoShot<T>>" in "algorithms/twoshot.h" "algorithms/direct.h";
    STAGED: trtar_call_args, FLOATS, Some(ALL_SIZES),
        "DirectTwoShot<T, Staged<T>>" in "algorithms/staged.h" "algorithms/direct.h";
    // PCIe bounds it, so kernels that are specialised for a world size would gain nothing.
    PAIRWISE: trtar_call_args, FLOATS, Some(&[]),
        "DirectTwoShot<T, Pairwise<T>>" in "algorithms/pairwise.h" "algorithms/direct.h";
    RING: trtar_call_args, FLOATS, Some(COMMON_SIZES), "Ring<T>" in "algorithms/ring.h";

    FUSED_SHORT: trtar_fused_args, FLOATS, Some(COMMON_SIZES),
        "FusedShort<T>" in "algorithms/fused/short.h";
    // On more ranks, `auto` takes one-shot only for calls that are short.
    FUSED_ONESHOT: trtar_fused_args, FLOATS, Some(&[2, 4]),
        "FusedOneShot<T>" in "algorithms/fused/oneshot.h";
    FUSED_TWOSHOT: trtar_fused_args, FLOATS, Some(COMMON_SIZES),
        "FusedDirect<T, FusedTwoShot<T>>" in "algorithms/fused/twoshot.h" "algorithms/fused/direct.h";
    FUSED_STAGED: trtar_fused_args, FLOATS, Some(COMMON_SIZES),
        "FusedDirect<T, FusedStaged<T>>" in "algorithms/fused/twoshot.h" "algorithms/fused/direct.h";
    FUSED_LOCAL: trtar_fused_args, FLOATS, None, "finish_locally<T>" in "algorithms/fused/local.h";

    MATMUL_ALL_REDUCE: trtar_matmul_args, HALVES, Some(&[2, 3, 4, 6, 8]),
        "MatMulAllReduce<T>" in "products/matmul_all_reduce.h";
    NORM_MATMUL: trtar_norm_matmul_args, HALVES, None, "norm_matmul<T>" in "products/norm_matmul.h";
    // The parts of a product that takes several kernels.
    MATMUL: trtar_matmul_args, HALVES, None, "matmul_locally<T>" in "products/terms.h";
    NORM_ROWS: trtar_fused_args, HALVES, None, "norm_rows<T>" in "algorithms/fused/local.h";
    ACTIVATE_ROWS: trtar_activation_args, HALVES, None, "activate_rows<T>" in "products/activation.h";

    // The float kernels are the reduce-scatter. An exchange that only copies moves bytes.
    EXCHANGE_LAMPORT: trtar_exchange_args, FLOATS_AND_BYTES, Some(COMMON_SIZES),
        "DirectExchange<T, LamportExchange<T>>" in "algorithms/direct_exchange.h";
    EXCHANGE_STAGED: trtar_exchange_args, FLOATS_AND_BYTES, Some(COMMON_SIZES),
        "DirectExchange<T, StagedExchange<T>>" in "algorithms/direct_exchange.h";

    // The algorithms with a codec. A slow link bounds them, as it does the plain pairwise one.
    STAGED_LOSSLESS: trtar_call_args, BFLOAT16, Some(&[]),
        "Staged<T, Lossless<T>>" in "algorithms/staged.h" "codecs/lossless.h";
    STAGED_INT8: trtar_call_args, HALVES, Some(&[]),
        "Staged<T, Int8<T>>" in "algorithms/staged.h" "codecs/int8.h";
    PAIRWISE_LOSSLESS: trtar_call_args, BFLOAT16, Some(&[]),
        "Staged<T, Lossless<T>, PairwiseStager>" in "algorithms/pairwise_coded.h" "codecs/lossless.h";
    PAIRWISE_INT8: trtar_call_args, HALVES, Some(&[]),
        "Staged<T, Int8<T>, PairwiseStager>" in "algorithms/pairwise_coded.h" "codecs/int8.h";
    FUSED_PAIRWISE_LOSSLESS: trtar_fused_args, BFLOAT16, Some(&[]),
        "StagedNewResidual<T, Lossless<T>, PairwiseStager>"
        in "algorithms/fused/coded.h" "algorithms/pairwise_coded.h" "codecs/lossless.h";
    FUSED_STAGED_LOSSLESS: trtar_fused_args, BFLOAT16, Some(&[]),
        "StagedNewResidual<T, Lossless<T>>" in "algorithms/fused/coded.h" "codecs/lossless.h";
    EXCHANGE_STAGED_LOSSLESS: trtar_exchange_args, BFLOAT16_AND_BYTES, Some(&[]),
        "StagedExchange<T, Lossless<T>>" in "algorithms/exchange.h" "codecs/lossless.h";
    EXCHANGE_STAGED_INT8: trtar_exchange_args, HALVES, Some(&[]),
        "StagedExchange<T, Int8<T>>" in "algorithms/exchange.h" "codecs/int8.h";

    PLAN: trtar_plan_args, FLOATS, Some(&[]), "PlanExecutor<T>" in "plan_executor/general.h";
    PLAN_FAST: trtar_plan_args, FLOATS, Some(&[]), "FastPlan<T>" in "plan_executor/fast_path.h";

    PROBE: trtar_group, UNTYPED, None, "probe" in "protocol/probe.h";
    SPREAD_ABORT: trtar_call_args, UNTYPED, None, "spread_abort" in "protocol/fault.h";
    MARK_PROGRESS: trtar_progress_args, UNTYPED, None, "mark_progress" in "protocol/progress.h";

    CHAIN_STEP: trtar_step_args, FLOATS, None, "chain_step<T>" in "command/chain_step.h";
    EMPTY: trtar_step_args, UNTYPED, None, "do_nothing" in "command/chain_step.h";
    SOAK_FILL: trtar_soak_args, UNTYPED, None, "soak::fill" in "command/soak.h";
    SOAK_CHECK: trtar_soak_args, UNTYPED, None, "soak::check" in "command/soak.h";
}
