//! The folder of compiled kernels. Each file is named by a hash of its key, and holds its bytes and their CRC-32.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Each release has kernels of its own, so files that have not been read for this long are removed.
const LONGEST_UNUSED: Duration = Duration::from_secs(90 * 24 * 3600);

pub struct KernelCache(PathBuf);

impl KernelCache {
    pub fn new(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub fn file(&self, key: impl Hash) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        self.0.join(format!("{:016x}", hasher.finish()))
    }

    /// Reads a file, if it is intact, and marks it as used.
    pub fn read(&self, key: impl Hash) -> Option<Vec<u8>> {
        let file = self.file(key);
        let image = read_intact(&file)?;
        // The cache may be read-only, and is then not pruned either.
        let _ = File::options().write(true).open(&file).and_then(|file| file.set_modified(SystemTime::now()));
        Some(image)
    }

    pub fn write(&self, key: impl Hash, image: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let mut new = tempfile::NamedTempFile::new_in(&self.0)?;
        new.write_all(&[image, &crc32fast::hash(image).to_le_bytes()].concat())?;
        new.persist(self.file(key)).map(drop).map_err(|error| error.error)
    }

    /// Removes the files that have long been unused. The user chooses the folder, so only intact files of ours go.
    pub fn prune(&self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let has_our_name =
                entry.file_name().to_str().is_some_and(|it| it.len() == 16 && u64::from_str_radix(it, 16).is_ok());
            let unused = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            let is_old = has_our_name && unused.is_some_and(|time| time > LONGEST_UNUSED);
            if is_old && read_intact(&entry.path()).is_some() {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn read_intact(file: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(file).ok()?;
    let (image, sum) = bytes.split_last_chunk()?;
    (!image.is_empty() && crc32fast::hash(image).to_le_bytes() == *sum).then(|| image.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_image_is_not_read() {
        let folder = tempfile::tempdir().unwrap();
        let cache = KernelCache::new(&folder.path().join("new"));
        cache.write("key", b"machine code").unwrap();
        assert_eq!(cache.read("key").unwrap(), b"machine code");
        let whole = fs::read(cache.file("key")).unwrap();
        for damaged in [&whole[..0], &whole[..9], &whole[1..], &[0; 4], &[0; 16]] {
            fs::write(cache.file("key"), damaged).unwrap();
            assert_eq!(cache.read("key"), None);
        }
    }

    #[test]
    fn only_long_unused_kernels_are_pruned() {
        let folder = tempfile::tempdir().unwrap();
        let cache = KernelCache::new(folder.path());
        for key in ["unused", "read", "new"] {
            cache.write(key, b"machine code").unwrap();
        }
        fs::write(cache.file("foreign"), "another program's file").unwrap();
        for key in ["unused", "read", "foreign"] {
            let file = File::options().write(true).open(cache.file(key)).unwrap();
            file.set_modified(SystemTime::now() - 2 * LONGEST_UNUSED).unwrap();
        }
        cache.read("read").unwrap();
        cache.prune();
        assert_eq!(["unused", "read", "new", "foreign"].map(|key| cache.file(key).exists()), [false, true, true, true]);
    }
}
