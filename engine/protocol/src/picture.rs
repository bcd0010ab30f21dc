//! The pictures that a message carries.

use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

/// The bytes of a PNG, JPEG, WebP or GIF file, which are decoded only when a model reads them. Clones share the bytes.
/// It is serialized as base64.
#[derive(Clone)]
pub struct Picture {
    bytes: Arc<[u8]>,
    digest: [u8; 32],
}

impl Picture {
    /// Creates a picture from the contents of its file.
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        let bytes = bytes.into();
        Self { digest: Sha256::digest(&bytes).into(), bytes }
    }

    /// The contents of the file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The SHA-256 of the contents.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }
}

impl PartialEq for Picture {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Picture {}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture({} bytes)", self.bytes.len())
    }
}

impl Serialize for Picture {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.bytes))
    }
}

impl<'de> Deserialize<'de> for Picture {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self::new).map_err(serde::de::Error::custom)
    }
}

/// A picture, and its place in a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacedPicture {
    /// How many bytes of the message's `content` come before the picture.
    pub offset: usize,
    pub picture: Picture,
}

/// What a model is given of a picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PictureSize {
    /// The width in pixels after resizing, of all tiles together.
    pub width: u32,
    /// The height, likewise.
    pub height: u32,
    /// The tokens that the picture takes in the prompt, with the markers around it.
    pub tokens: usize,
}

/// How finely a model looks at pictures. More detail takes more tokens and more time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PictureDetail {
    /// About a quarter of the most tokens of `Normal`, or fewer, if the model's family allows that.
    Low,
    /// The sizes in the model's own files. Qwen and youtu-VL, whose limits are far higher, take up to 2,048 tokens.
    #[default]
    Normal,
    /// More pixels than `Normal`, if the model's family allows that.
    High,
}

impl fmt::Display for PictureDetail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Whether a model can see pictures.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Vision {
    /// The model has no vision tower.
    #[default]
    None,
    /// The model has a tower, which takes `bytes` of memory from the first picture on.
    Ready { bytes: u64 },
    /// The model is a GGUF of a family that can see, and its `mmproj` file was not found.
    NeedsProjector,
    /// The model has a tower that sconce cannot run. `reason` is a sentence.
    Unusable { reason: String },
}
