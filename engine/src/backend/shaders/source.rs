//! The list of our shaders, and the source text that each is compiled from.

use super::arguments::{LANES, WIDE, declarations};
use super::dequantizers::Dequantizer;

/// A file's text after a `#line` directive, so that the compiler's errors name the file.
macro_rules! with_name {
    ($file:literal) => {
        concat!("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file)))
    };
}

const PRELUDE: &str = include_str!("kernels/prelude.metal");
pub const COMMON: &str = with_name!("common.h");
/// The headers for the shaders that read weights.
pub const WEIGHTS: [&str; 2] = [with_name!("formats.h"), with_name!("matrices.h")];
/// The header that comes between those two, where a product reads whole words.
pub const WORDS: &str = with_name!("words.h");

/// How much of a compiler's report is shown.
const REPORT_CHARACTERS: usize = 800;

macro_rules! shaders {
    ($($file:literal { $($shader:ident = $name:ident / $threads:expr),* $(,)? })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Shader { $($($shader),*),* }

        impl Shader {
            pub const ALL: &[Self] = &[$($(Self::$shader),*),*];

            pub fn name(self) -> &'static str {
                match self { $($(Self::$shader => stringify!($name)),*),* }
            }

            /// The number of threads in each threadgroup.
            pub fn threads(self) -> usize {
                match self { $($(Self::$shader => $threads),*),* }
            }

            /// The name and the text of the file that defines the shader.
            pub fn file(self) -> (&'static str, &'static str) {
                match self { $($(Self::$shader)|* => ($file, include_str!(concat!("kernels/", $file)))),* }
            }
        }
    };
}

// No file has both optional and required shaders, so that if the former fail to compile, the latter do not.
shaders! {
    "rows.metal" {
        Copy = copy_runs / WIDE,
        Add = add_scaled / WIDE,
        Map = map_values / WIDE,
        Gate = gated_activation / WIDE,
        CastToF16 = cast_to_f16 / WIDE,
        CastToF32 = cast_to_f32 / WIDE,
        Rotate = rope_heads / WIDE,
        Normalize = normalize_runs / WIDE,
    }
    "vectors.metal" { Vector = multiply_vector / LANES, Transposed = multiply_transposed / LANES }
    "gated.metal" { Gated = multiply_gated / LANES }
    "several.metal" { Several = multiply_several / LANES }
    "tiles.metal" { Tiles = multiply_tiles / WIDE }
    "attention.metal" {
        Store = store_entries / WIDE,
        Attend = attend_part / LANES,
        Merge = merge_parts / WIDE,
        Index = score_positions / WIDE,
    }
    "attention_tiles.metal" {
        AttendTiles128 = attend_tiles_128 / WIDE,
        AttendTiles256 = attend_tiles_256 / WIDE,
        AttendTiles576 = attend_tiles_576 / WIDE,
    }
    "heads.metal" { Heads = prepare_heads / LANES }
    "experts.metal" { Route = route_token / LANES, Members = list_members / WIDE, Sum = sum_experts / WIDE }
    "recurrent.metal" {
        Convolve = convolve_columns / WIDE,
        Scan = selective_scan / LANES,
        Delta = apply_delta_rule / LANES,
    }
}

impl Shader {
    /// All the shaders in this shader's file, including itself.
    pub fn of_its_file(self) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(move |other| other.file().0 == self.file().0)
    }

    /// The complete text that Metal compiles for this shader's file.
    pub fn source(self, dequantizer: Option<Dequantizer>) -> String {
        let weights = dequantizer.map(|dequantizer| {
            let words = dequantizer.word_dot().map(|name| format!("#define DOT_RUN {name}\n{WORDS}"));
            let [formats, matrices] = WEIGHTS;
            format!("#define DECODE {}\n{formats}{}{matrices}", dequantizer.name(), words.unwrap_or_default())
        });
        let (name, text) = self.file();
        format!("{PRELUDE}{}{COMMON}{}#line 1 \"{name}\"\n{text}", declarations(), weights.unwrap_or_default())
    }
}

/// A compiler's report from its first error on. Warnings may come before it, and later errors follow from it.
pub fn first_error(report: &str) -> String {
    let before = &report[..report.find("error:").unwrap_or(0)];
    format!("{:.REPORT_CHARACTERS$}", &report[before.rfind('\n').map_or(0, |end| end + 1)..])
}
