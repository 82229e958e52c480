//! Turns each row of the kernel table into a translation unit.

use crate::process::{Result, list_setting};

/// An element type: its C++ name, and the code of its `DType`, or -1 for none.
type Type = (&'static str, i32);

const FLOATS_AND_BYTES: &[Type] = &[("Float16", 0), ("BFloat16", 1), ("Float32", 2), ("Bytes", -1)];
const FLOATS: &[Type] = FLOATS_AND_BYTES.split_at(3).0;
const HALVES: &[Type] = FLOATS.split_at(2).0;
const BFLOAT16: &[Type] = HALVES.split_at(1).1;
const BFLOAT16_AND_BYTES: &[Type] = &[HALVES[1], FLOATS_AND_BYTES[3]];
const UNTYPED: &[Type] = &[("", -1)];

const ALL_SIZES: &[u32] = &[2, 3, 4, 5, 6, 7, 8];
const COMMON_SIZES: &[u32] = &[2, 4, 8];

pub struct Row {
    pub name: &'static str,
    args: &'static str,
    types: &'static [Type],
    world_sizes: Option<&'static [u32]>,
    code: &'static str,
    headers: &'static [&'static str],
}

macro_rules! kernels {
    ($($name:ident: $args:ident, $types:expr, $sizes:expr, $code:literal in $($file:literal)+;)*) => {
        pub const TABLE: &[Row] = &[$(Row {
            name: stringify!($name),
            args: stringify!($args),
            types: $types,
            world_sizes: $sizes,
            code: $code,
            headers: &[$($file),+],
        }),*];
    };
}

include!("../src/kernels/table.rs");

/// The kernels that a development build keeps. General kernels take any world size, so leaving a
/// size out costs only speed.
pub struct Filter {
    types: Vec<String>,
    world_sizes: Vec<String>,
}

impl Filter {
    pub fn new() -> Result<Self> {
        let chosen = |name, all: Vec<String>| -> Result<_> {
            let chosen = list_setting(name).unwrap_or_else(|| all.clone());
            if chosen.is_empty() || chosen.iter().any(|it| !all.contains(it)) {
                Err(format!("{name} is {chosen:?}: choose among {}", all.join(",")))?;
            }
            Ok(chosen)
        };
        let types = FLOATS.iter().map(|(name, _)| name.to_lowercase()).collect();
        let world_sizes = ALL_SIZES.iter().map(u32::to_string).collect();
        Ok(Self {
            types: chosen("TRTAR_KERNEL_TYPES", types)?,
            world_sizes: chosen("TRTAR_KERNEL_RANKS", world_sizes)?,
        })
    }
}

impl Row {
    /// The same text serves both compilers. The host's also defines the family's descriptor.
    pub fn source(&self, filter: &Filter) -> String {
        let Self { name, args, code, .. } = self;
        let frame = self.world_sizes.map(|_| &"protocol/frame.h");
        let includes: String =
            self.headers.iter().chain(frame).map(|it| format!("#include \"{it}\"\n")).collect();

        // A family cannot be empty.
        let types = self.types.iter().filter(|(name, dtype)| {
            *dtype < 0 || self.types.len() == 1 || filter.types.contains(&name.to_lowercase())
        });
        let sizes = self.world_sizes.unwrap_or_default().iter();
        let sizes = sizes.filter(|size| filter.world_sizes.contains(&size.to_string()));
        let (mut kernels, mut entries) = (String::new(), String::new());
        for (element, dtype) in types {
            for ranks in [&0].into_iter().chain(sizes.clone()) {
                let (mut symbol, mut body) = (format!("trtar_{name}"), code.to_string());
                let mut alias = String::new();
                if !element.is_empty() {
                    symbol += &format!("_{element}");
                    alias = format!("using T = {element}; ");
                }
                if self.world_sizes.is_some() {
                    symbol += &format!("_{ranks}");
                    body = format!("run_collective<{code}, {ranks}>");
                }
                let symbol = symbol.to_lowercase();
                kernels += &format!("TRTAR_KERNEL({symbol}, {args}) {{ {alias}{body}(args); }}\n");
                let on_host =
                    format!("[](const void* it) {{ {symbol}(*static_cast<const {args}*>(it)); }}");
                let shared = format!("kIsProduct<{args}> ? TRTAR_PRODUCT_SHARED_BYTES : 0");
                entries += &format!("  {{\"{symbol}\", {on_host}, {dtype}, {shared}, {ranks}}},\n");
            }
        }

        let collective = match self.world_sizes {
            Some(_) => format!("true, {code}::kSharded, {code}::kSlotsPerRank"),
            None => "false, false, 0".into(),
        };
        let element = if self.world_sizes.is_some() { "using T = Float32;" } else { "" };
        format!(
            "{includes}
using namespace trtar;

{kernels}
#ifndef __CUDACC__
#include <iterator>
#include \"abi/kernels.h\"
{element}
static constexpr trtar_kernel kKernels[] = {{
{entries}}};
extern \"C\" constexpr trtar_family trtar_family_{name} = {{kKernels, std::size(kKernels), {collective}}};
#endif
"
        )
    }
}
