//! Finds NVRTC and cuBLAS, which NVIDIA's installers, pip and conda all put where the system does not look for
//! libraries.

use std::env::var_os;
use std::error::Error as _;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::device::{CudaDevice, OLDEST_DRIVER};
use crate::backend::{Error, Result};

/// Returns whether cudarc can now load cuBLAS. A copy that the system finds is preferred. cudarc asks only by name, and
/// that also finds a library that has already been loaded by its path.
pub fn find_cublas(device: &CudaDevice) -> bool {
    // SAFETY: this loads NVIDIA's library, whose initializers ask nothing of the caller.
    let is_present = || unsafe { cudarc::cublas::sys::is_culib_present() };
    let load_usual_copy = || copies("libcublas", "libcublasLt", device, usual_folders()).find_map(|(_, it)| it.ok());
    is_present() || load_usual_copy().map(std::mem::forget).is_some() && is_present()
}

/// Loads one copy of NVRTC after another: those in the folders under `downloads`, and those in the usual folders.
pub fn nvrtc_copies(device: &CudaDevice, downloads: Option<&Path>) -> impl Iterator<Item = (PathBuf, Result<Library>)> {
    let mut folders = downloads.filter(|it| it.is_absolute()).map(|it| starting_with(it, "")).unwrap_or_default();
    // A hidden folder is one that is still being unpacked.
    folders.retain(|folder| folder.file_name().is_some_and(|name| !name.to_string_lossy().starts_with('.')));
    folders.extend(usual_folders());
    copies("libnvrtc", "libnvrtc-builtins", device, folders)
}

/// Loads the copies of a library one by one, from the newest major version that the driver supports. The `companion`
/// library is loaded first, since the library asks for that by name.
fn copies(
    name: &str,
    companion: &str,
    device: &CudaDevice,
    folders: Vec<PathBuf>,
) -> impl Iterator<Item = (PathBuf, Result<Library>)> {
    let majors = (OLDEST_DRIVER / 1000..=device.driver / 1000).rev();
    let places: Vec<_> = majors.flat_map(|major| folders.iter().map(move |it| (it.clone(), major))).collect();
    places.into_iter().filter_map(move |(folder, major)| {
        let file = Some(folder.join(format!("{name}.so.{major}"))).filter(|file| file.exists())?;
        let companion = starting_with(&folder, &format!("{companion}.so.{major}")).into_iter().next()?;
        let library = open(&companion).map(std::mem::forget).and_then(|()| open(&file));
        Some((file, library))
    })
}

pub fn open(file: &Path) -> Result<Library> {
    // SAFETY: the file has the name of one of NVIDIA's libraries, in a folder of the user's or the system's.
    unsafe { Library::new(file) }.map_err(|error| {
        let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        Error::failed(format!("one of NVIDIA's libraries could not be loaded: {cause}"))
    })
}

/// The folders to search. Those that the user's environment names come before those of system-wide installations.
fn usual_folders() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os);
    let roots = named.map(PathBuf::from).chain(std::env::home_dir().map(|home| home.join(".local")));
    let toolkits = starting_with(Path::new("/usr/local"), "cuda").into_iter().chain(["/opt/cuda".into()]);
    // A relative path would load code from whatever folder sconce was started in.
    roots.chain(toolkits).filter(|root| root.is_absolute()).flat_map(|root| folders_under(&root)).collect()
}

fn folders_under(root: &Path) -> Vec<PathBuf> {
    let pythons = starting_with(&root.join("lib"), "python3");
    let wheels = pythons.iter().flat_map(|python| starting_with(&python.join("site-packages/nvidia"), "cu"));
    [root.join("lib64"), root.join("lib")].into_iter().chain(wheels.map(|wheel| wheel.join("lib"))).collect()
}

fn starting_with(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.filter(|it| it.file_name().to_string_lossy().starts_with(start)).map(|it| it.path()).collect();
    paths.sort();
    paths
}
