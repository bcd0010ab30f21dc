//! Runs of planes that lie side by side in their file, and so go to a GPU's own memory in one copy.

use crate::weights::Bytes;

/// The alignment of each run on the device, whatever its offset in its file.
pub const RUN_ALIGNMENT: usize = 256;

/// Joins planes that overlap, and those that touch if the later one stays aligned for 16-byte loads.
pub fn runs<'a>(planes: impl Iterator<Item = &'a Bytes>) -> Vec<Bytes> {
    let mut planes: Vec<_> = planes.filter(|plane| !plane.is_empty()).collect();
    planes.sort_by_key(|plane| plane.as_ptr().addr());
    let mut runs: Vec<Bytes> = Vec::new();
    for plane in planes {
        let (file, range) = plane.in_file();
        let joined = runs.last().map(Bytes::in_file).and_then(|(last_file, last)| {
            let follows = range.start < last.end || range.start == last.end && last.len().is_multiple_of(16);
            (follows && last_file.as_ptr() == file.as_ptr()).then(|| file.part(last.start..last.end.max(range.end)))?
        });
        runs.truncate(runs.len() - usize::from(joined.is_some()));
        runs.push(joined.unwrap_or_else(|| plane.clone()));
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn planes_are_joined_only_where_alignment_survives() {
        let (file, other) = (Bytes::copy_of(&[0; 200]), Bytes::copy_of(&[0; 200]));
        let ranges = [35..42, 3..35, 42..60, 50..70, 55..58, 100..116, 0..0];
        let planes: Vec<_> =
            ranges.into_iter().map(|it| file.part(it)).chain([other.part(116..120)]).flatten().collect();
        let mut found: Vec<_> = runs(planes.iter()).iter().map(|run| run.in_file().1).collect();
        found.sort_by_key(|run| run.start);
        assert_eq!(found, [3..42, 42..70, 100..116, 116..120]);
    }
}
