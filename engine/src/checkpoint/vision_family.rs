//! The families of vision towers, which a folder's config or an `mmproj` declares.

/// The kind of tower. It decides the tensors' names and how a picture is cut into views. The code that runs a tower
/// never sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VisionFamily {
    SmolVlm,
    /// Qwen3-VL and Qwen3.5.
    Qwen,
    Gemma3,
    Gemma4,
    /// Gemma 4's embedder, which has no blocks.
    Gemma4Unified,
    KimiVl,
    MiniCpm,
    YoutuVl,
}
