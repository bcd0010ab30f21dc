//! A file on its way into the cache, hashed as it grows.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use sconce_engine::Control;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::api::RemoteFile;

pub struct Partial<'a> {
    remote: &'a RemoteFile,
    file: File,
    length: u64,
    hash: Hash,
}

#[derive(Clone)]
enum Hash {
    /// A large file's tag is the SHA-256 of its contents.
    Large(Sha256),
    /// A small file's tag is its id in Git or, on some mirrors, its plain SHA-1.
    Small { git: Sha1, plain: Sha1 },
    /// A mirror's own kind of tag says nothing about the contents.
    Unknown,
}

impl Hash {
    fn new(remote: &RemoteFile) -> Self {
        match remote.etag.len() {
            _ if !remote.etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => Self::Unknown,
            64 => Self::Large(Sha256::new()),
            40 => Self::Small { git: Sha1::new_with_prefix(format!("blob {}\0", remote.size)), plain: Sha1::new() },
            _ => Self::Unknown,
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Large(hash) => hash.update(bytes),
            Self::Small { git, plain } => [git, plain].into_iter().for_each(|hash| hash.update(bytes)),
            Self::Unknown => {}
        }
    }
}

impl<'a> Partial<'a> {
    /// Takes up what an earlier download left at `path`.
    pub fn open(path: &Path, remote: &'a RemoteFile, control: &Control) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let mut partial = Self { remote, file, length: 0, hash: Hash::new(remote) };
        let mut buffer = vec![0; 1 << 20];
        while let length @ 1.. = partial.file.read(&mut buffer)? {
            if control.is_cancelled() {
                return Err(io::Error::other("cancelled"));
            }
            partial.count(&buffer[..length]);
        }
        Ok(partial)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.count(bytes);
        Ok(())
    }

    pub fn clear(&mut self) -> io::Result<()> {
        (self.length, self.hash) = (0, Hash::new(self.remote));
        self.file.set_len(0)?;
        self.file.rewind()
    }

    /// How the contents differ from what the Hub announced, if they do.
    pub fn flaw(&self) -> Option<String> {
        let RemoteFile { size, etag, .. } = self.remote;
        if self.length != *size {
            return Some(format!("the server sent {} bytes, not {size}", self.length));
        }
        let found = match self.hash.clone() {
            Hash::Large(hash) => vec![hex(&hash.finalize())],
            Hash::Small { git, plain } => vec![hex(&git.finalize()), hex(&plain.finalize())],
            Hash::Unknown => return None,
        };
        (!found.contains(&etag.to_lowercase())).then(|| format!("the file's hash is {}, not {etag}", found[0]))
    }

    pub fn close(self) -> io::Result<()> {
        self.file.sync_all()
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.length += bytes.len() as u64;
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
