//! Downloads NVRTC, which is all that an NVIDIA GPU needs besides its driver. Callers ask the user first.

mod package;
mod source;
#[cfg(all(test, unix))]
mod tests;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sconce_engine::{Control, CudaSetup};
use sconce_protocol::{Code, Diagnostic, Event, Kernels, Stage};
use sconce_session::{CompilerOffer, Settings};
use zip::ZipArchive;

pub use self::package::Package;
use self::source::{Source, VARIABLE};
use crate::abort::Abort;
use crate::load_options::load_options;
use crate::models::hub::{Checksum, ProgressMeter, RemoteFile};
use crate::models::while_locked;
use crate::{files, net, paths};

const LICENCE: &str = "https://docs.nvidia.com/cuda/eula/index.html";
/// The folder in which a package is unpacked. The engine passes over hidden folders.
const STAGING: &str = ".unpacking";

/// Looks for the GPU and for NVRTC as a load would.
pub fn setup() -> Result<CudaSetup, Diagnostic> {
    sconce_engine::cuda_setup(&load_options(&Settings::default(), Kernels::default()))
}

pub struct Download {
    package: Package,
    source: Source,
    /// The folder that holds each package's own folder.
    downloads: PathBuf,
}

impl Download {
    pub fn for_this_machine(setup: &CudaSetup) -> Result<Self, Diagnostic> {
        let Some(package) = Package::for_this_machine(setup.driver_major) else {
            let message = "sconce can download NVRTC only on Linux with glibc, for x86-64 and ARM64.";
            let hint = "Install NVIDIA's CUDA toolkit, which has NVRTC.";
            return Err(Diagnostic::new(Code::DeviceUnavailable, "cuda", message, hint));
        };
        let source = Source::new(&package, net::variable(VARIABLE).as_deref());
        Ok(Self { package, source, downloads: paths::nvrtc_dir() })
    }

    pub fn offer(&self) -> CompilerOffer {
        CompilerOffer {
            name: format!("NVRTC {}", self.package.version),
            bytes: self.package.bytes,
            source: self.source.name(),
            licence: LICENCE.to_owned(),
        }
    }

    pub fn folder(&self) -> PathBuf {
        self.downloads.join(format!("{}-{}", self.package.version, self.package.arch))
    }

    /// Downloads, checks and unpacks the package. Stopped at any point, it leaves nothing that the engine would load.
    pub fn run(&self, control: &Control, emit: &dyn Fn(Event)) -> Result<(), Abort> {
        self.install(&self.fetch(control, emit)?, control)
    }

    fn install(&self, archive: &File, control: &Control) -> Result<(), Abort> {
        let unpack = || self.unpack(archive, control).map_err(|error| files::write_failed(&self.folder(), error));
        while_locked(&self.downloads.join(STAGING), unpack)
            .map_err(|failure| if control.is_cancelled() { Abort::Cancelled } else { failure.into() })
    }

    /// Returns the checked archive. Its file has no name, so nothing can change it after the check or leave it behind.
    fn fetch(&self, control: &Control, emit: &dyn Fn(Event)) -> Result<File, Abort> {
        let unwritable = |error| files::write_failed(&self.downloads, error);
        let failed = |error: io::Error| self.failed(&error.to_string(), control);
        fs::create_dir_all(&self.downloads).map_err(unwritable)?;
        let mut archive = tempfile::tempfile_in(&self.downloads).map_err(unwritable)?;

        let Package { bytes, sha256, .. } = self.package;
        let pinned = RemoteFile { name: self.package.file_name(), size: bytes, etag: sha256.to_owned(), commit: None };
        let mut checksum = Checksum::new(&pinned);
        let mut meter = ProgressMeter::new(Stage::Downloading, 0, bytes, emit);
        meter.report(0);
        let mut body = self.source.open(control).map_err(failed)?.take(bytes + 1);
        let mut buffer = vec![0; 1 << 18];
        while let length @ 1.. = body.read(&mut buffer).map_err(failed)? {
            archive.write_all(&buffer[..length]).map_err(unwritable)?;
            checksum.update(&buffer[..length]);
            meter.report(checksum.length());
            if control.is_cancelled() {
                return Err(Abort::Cancelled);
            }
        }
        match (checksum.length(), checksum.flaw()) {
            (_, None) => Ok(archive),
            (length, _) if length > bytes => Err(self.failed(&format!("it has more than {bytes} bytes"), control)),
            (length, _) if length < bytes => Err(self.failed(&format!("it has {length} bytes, not {bytes}"), control)),
            (_, Some(flaw)) => Err(self.failed(&flaw, control)),
        }
    }

    fn unpack(&self, archive: &File, control: &Control) -> io::Result<()> {
        let staging = self.downloads.join(STAGING);
        remove_folder(&staging)?;
        fs::create_dir(&staging)?;
        let unpacked = self.extract(archive, &staging).and_then(|()| {
            if control.is_cancelled() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            // A copy that is already there is damaged, or the engine would have taken it.
            remove_folder(&self.folder())?;
            fs::rename(&staging, self.folder())
        });
        unpacked.and(remove_folder(&staging))
    }

    /// Writes the package's members as plain files. No name, link or permission comes from the archive.
    fn extract(&self, archive: &File, folder: &Path) -> io::Result<()> {
        let mut archive = ZipArchive::new(archive)?;
        for member in self.package.members() {
            let entry = archive.by_name(&member).ok().filter(|entry| entry.is_file());
            let mut entry = entry.ok_or_else(|| io::Error::other(format!("the archive has no file {member}")))?;
            let mut file = File::create_new(folder.join(files::file_name(Path::new(&member))))?;
            io::copy(&mut entry, &mut file)?;
            file.sync_all()?;
        }
        Ok(())
    }

    fn failed(&self, cause: &str, control: &Control) -> Abort {
        if control.is_cancelled() {
            return Abort::Cancelled;
        }
        let message = format!("The download from {} failed: {cause}. Nothing was installed.", self.source.name());
        let hint = format!(
            "Check the network and the proxy variables, then run `sconce setup cuda`. {VARIABLE} can name a mirror, \
             or a copy of {}",
            self.package.url()
        );
        Diagnostic::new(Code::DownloadFailed, "NVRTC", message, hint).into()
    }
}

/// Removes a folder. One that is not there counts as removed.
fn remove_folder(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|error| if folder.exists() { Err(error) } else { Ok(()) })
}

/// Confirms that the engine can load what was downloaded. It cannot from a disk that is mounted `noexec`, for example.
pub fn require_usable() -> Result<(), Diagnostic> {
    setup()?.nvrtc.map(drop).map_err(|reason| {
        let message = format!("NVRTC was downloaded, but cannot be used: {reason}.");
        let hint = "Install NVIDIA's CUDA toolkit, or point SCONCE_HOME at a disk from which programs may run.";
        Diagnostic::new(Code::DeviceUnavailable, "cuda", message, hint)
    })
}
