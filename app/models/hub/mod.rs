//! The Hugging Face Hub, and the cache that sconce shares with its other clients.

mod api;
pub mod cache;
mod checksum;
mod download;
mod id;
pub mod layout;
pub mod link;
mod partial;
mod plan;
mod preflight;
pub mod projector;
mod remove;
mod shared_blobs;
mod token;

use sconce_engine::Control;
use sconce_session::{ModelEntry, Place};

pub use api::{RemoteFile, is_offline};
pub use checksum::{Checksum, hex};
pub use id::HubId;
pub use plan::{DownloadPlan, ProgressMeter, plan, plan_projector};
pub use remove::remove;

use crate::abort::Abort;

/// The GGUF quantizations that the repository offers, smallest first.
pub fn quantizations(id: &HubId, control: &Control) -> Result<Vec<ModelEntry>, Abort> {
    let hub = api::Hub::new(id, control, None)?;
    let listing = hub.listing()?;
    let mut entries = Vec::new();
    for variant in layout::quantizations(&listing.names()) {
        let id = id.with_tag(&variant.format);
        let size = |name: &String| listing.size(name).map_or_else(|| hub.describe(name).map(|file| file.size), Ok);
        let bytes =
            variant.files.iter().try_fold(0, |sum: u64, name| size(name).map(|size| sum.saturating_add(size)))?;
        let cached = cache::locate(&id).is_some();
        entries.push(ModelEntry {
            name: id.to_string(),
            format: variant.format,
            bytes: Some(bytes),
            place: if cached { Place::Local } else { Place::Download },
            origin: if cached { cache::STORE.to_owned() } else { listing.licence().to_owned() },
            ..ModelEntry::default()
        });
    }
    entries.sort_by_key(|entry| entry.bytes);
    Ok(entries)
}
