//! Chooses the models that the first run offers, by their memory, their speed and their download size.

use sconce_protocol::Device;
use sconce_session::{ModelEntry, Place, Verdict};

use super::{Catalogue, Speeds};

/// The least speed of a recommended model, in tokens a second. It is somewhat faster than people read.
pub const LEAST_SPEED: f64 = 10.0;
/// The largest download that is recommended. It takes about ten minutes at 100 Mbit/s.
const LARGEST_DOWNLOAD_BYTES: u64 = 8_000_000_000;

impl Catalogue {
    /// Gives each download among `rows` its speed, and its rank if it suits this machine. If none does, the smallest of
    /// the ranked entries keeps its rank.
    pub fn recommend(&self, rows: &mut [ModelEntry], speeds: &mut Speeds) {
        let mut candidates = Vec::new();
        for row in rows {
            let Some(entry) = self.entries.get(&row.name) else { continue };
            if row.place == Place::Download {
                row.speed = speeds.of_row(row, entry.active_share());
            }
            if entry.recommend.is_none() || entry.bytes.is_none() || row.is_unusable() {
                continue;
            }
            let is_quick = match row.speed {
                // Any CUDA device that holds the whole model is several times as fast as its host.
                Some(speed) if speed.leaves_out_gpu && speeds.device() == Device::Cuda => true,
                Some(speed) => speed.tokens_per_second >= LEAST_SPEED,
                None => false,
            };
            let is_modest = row.bytes.is_some_and(|bytes| bytes <= LARGEST_DOWNLOAD_BYTES);
            if row.verdict == Some(Verdict::Fits) && (entry.is_ranked_by_user || is_quick && is_modest) {
                row.rank = entry.recommend;
            }
            candidates.push((row, entry));
        }
        if candidates.iter().all(|(row, _)| row.rank.is_none())
            && let Some((row, entry)) = candidates.into_iter().min_by_key(|(_, entry)| entry.bytes)
        {
            row.rank = entry.recommend;
        }
    }
}

#[cfg(test)]
mod tests {
    use sconce_engine::CudaMemory;

    use super::*;
    use crate::models::MemoryBudget;

    /// The best of the built-in entries, with the host's free memory in GB, and the bandwidth in GB/s.
    fn best(host: f64, gpu: Option<CudaMemory>, bandwidth: f64) -> String {
        let budget = MemoryBudget { host: Some((host * 1e9) as u64), gpu, context: None };
        let mut speeds =
            Speeds::with_bandwidth(bandwidth * 1e9, if budget.uses_cuda() { Device::Cuda } else { Device::Cpu });
        let mut catalogue = Catalogue::built_in().0;
        // This entry would be the best, but for its 14.6 GB.
        catalogue.entries.get_mut("gemma-4-26b-a4b").unwrap().recommend = Some(99);
        let mut rows = catalogue.list(&[], &budget);
        catalogue.recommend(&mut rows, &mut speeds);
        rows.into_iter().filter(|row| row.rank.is_some()).max_by_key(|row| row.rank).unwrap().name
    }

    #[test]
    fn the_recommendation_follows_the_speed_and_the_memory() {
        assert_eq!(best(24.0, None, 20.0), "granite-4.0-h-tiny");
        assert_eq!(best(24.0, None, 50.0), "qwen3.5-4b");
        assert_eq!(best(6.0, None, 400.0), "qwen3.5-4b");
        assert_eq!(best(24.0, Some(CudaMemory::Own(24_000_000_000)), 20.0), "qwen3.5-9b");
        assert_eq!(best(24.0, Some(CudaMemory::Unified), 20.0), "qwen3.5-9b");
    }

    #[test]
    fn the_smallest_model_is_recommended_if_none_suits() {
        assert_eq!(best(0.1, None, 400.0), "smollm2-135m");
        assert_eq!(best(24.0, None, 0.1), "smollm2-135m");
    }

    #[test]
    fn a_large_download_is_not_recommended_even_where_it_would_run_well() {
        assert_eq!(best(500.0, None, 400.0), "qwen3.5-9b");
    }
}
