//! The instruction sets that this processor has, and the way into code that is compiled for one of them.

use super::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, vnni::Avx512, vnni::AvxVnni};
#[cfg(target_arch = "aarch64")]
use super::{neon::Neon, neon_dots::I8mm};

/// The implementation of [`Isa`](super::Isa) that an instruction set uses.
#[derive(Clone, Copy, Debug)]
pub enum Vectors {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// The implementation of [`LineDots`](super::LineDots) and [`GroupDots`](super::GroupDots) that an instruction set uses.
#[derive(Clone, Copy, Debug)]
pub enum Dots {
    None,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

/// The SIMD code to run. Newer sets replace only the products, and share all other operations with the set before them.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet {
    name: &'static str,
    pub vectors: Vectors,
    pub dots: Dots,
}

impl InstructionSet {
    pub const PORTABLE: Self = Self { name: "portable", vectors: Vectors::Portable(Portable), dots: Dots::None };

    /// All the sets that this processor has, slowest first.
    pub fn available() -> Vec<Self> {
        let mut sets = vec![Self::PORTABLE];
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = Avx2::detect() {
            let with = |name, dots| Self { name, vectors: Vectors::Avx2(avx2), dots };
            sets.push(with("avx2", Dots::Avx2(avx2)));
            sets.extend(AvxVnni::detect().map(|it| with("avx-vnni", Dots::AvxVnni(it))));
            sets.extend(Avx512::detect().map(|it| with("avx512", Dots::Avx512(it))));
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(neon) = Neon::detect() {
            let with = |name, dots| Self { name, vectors: Vectors::Neon(neon), dots };
            sets.push(with("neon", Dots::Neon(neon)));
            sets.extend(I8mm::detect().map(|it| with("i8mm", Dots::I8mm(it))));
        }
        sets
    }

    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::PORTABLE)
    }

    /// Whether the set has byte products.
    pub fn is_tuned(self) -> bool {
        !matches!(self.dots, Dots::None)
    }

    pub fn name(self) -> &'static str {
        self.name
    }
}

/// Compiles `$body` once for each instruction set, and runs the version for `$set`. The macro's first word chooses the
/// trait of the body's argument:
///
/// | first word | trait | sets |
/// |---|---|---|
/// | none | `Isa` | all |
/// | `lines` | `Lines` | all |
/// | `tuned` | `Quads` | tuned ones |
/// | `groups` | `GroupDots` | tuned ones |
/// | `dots` | `LineDots` | tuned ones |
/// | `words` | `WordDots` | tuned ones of x86 |
macro_rules! vectorized {
    (@enter $set:ident, $body:expr) => {
        $set.enter(
            #[inline(always)]
            || $body,
        )
    };
    (tuned $set:expr, |$isa:ident| $body:expr) => {
        match $set.vectors {
            $crate::simd::Vectors::Portable(_) => unreachable!("the caller checked `is_tuned`"),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Vectors::Avx2($isa) => vectorized!(@enter $isa, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Vectors::Neon($isa) => vectorized!(@enter $isa, $body),
        }
    };
    (lines $set:expr, |$lines:ident| $body:expr) => {
        match $set.dots {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Dots::Avx512($lines) => vectorized!(@enter $lines, $body),
            _ => vectorized!($set, |$lines| $body),
        }
    };
    (groups $set:expr, |$dots:ident| $body:expr) => {
        match $set.dots {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Dots::AvxVnni($dots) => vectorized!(@enter $dots, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Dots::Avx512($dots) => vectorized!(@enter $dots, $body),
            _ => vectorized!(tuned $set, |$dots| $body),
        }
    };
    (dots $set:expr, |$dots:ident| $body:expr) => {
        match $set.dots {
            $crate::simd::Dots::None => unreachable!("the caller checked `is_tuned`"),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Dots::Avx2($dots) => vectorized!(@enter $dots, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Dots::AvxVnni($dots) => vectorized!(@enter $dots, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Dots::Avx512($dots) => vectorized!(@enter $dots, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Dots::Neon($dots) => vectorized!(@enter $dots, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Dots::I8mm($dots) => vectorized!(@enter $dots, $body),
        }
    };
    (words $set:expr, |$dots:ident| $body:expr) => {
        vectorized!(dots $set, |$dots| $body)
    };
    ($set:expr, |$isa:ident| $body:expr) => {
        match $set.vectors {
            $crate::simd::Vectors::Portable($isa) => vectorized!(@enter $isa, $body),
            _ => vectorized!(tuned $set, |$isa| $body),
        }
    };
}
pub(crate) use vectorized;
