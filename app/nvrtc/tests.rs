use std::io::Cursor;

use sconce_test_support::{MockServer, Response};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::*;
use crate::models::hub::hex;

const LIBRARY: &str = "nvidia/cu13/lib/libnvrtc.so.13";
const BUILTINS: &str = "nvidia/cu13/lib/libnvrtc-builtins.so.13.0";
const LICENCE_FILE: &str = "nvidia_cuda_nvrtc-13.0.88.dist-info/licenses/License.txt";
const INSTALLED: [&str; 3] =
    ["13.0.88-x86_64/License.txt", "13.0.88-x86_64/libnvrtc-builtins.so.13.0", "13.0.88-x86_64/libnvrtc.so.13"];

/// An archive whose files each hold their own name, and whose links lead out of it.
fn archive(names: &[&str], links: &[&str]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for link in links {
        zip.add_symlink(*link, "../../..", SimpleFileOptions::default()).unwrap();
    }
    for name in names {
        zip.start_file(*name, SimpleFileOptions::default()).unwrap();
        zip.write_all(name.as_bytes()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn wheel() -> Vec<u8> {
    archive(&[LIBRARY, BUILTINS, LICENCE_FILE], &[])
}

fn serving(response: Response) -> MockServer {
    MockServer::start(move |_| response.clone())
}

/// A download into `home` from `source`, which is pinned to the bytes of `pinned`.
fn download(pinned: &[u8], source: &str, home: &TempDir) -> Download {
    let sha256 = hex(&Sha256::digest(pinned)).leak();
    let package = Package { bytes: pinned.len() as u64, sha256, ..Package::choose("x86_64", 13).unwrap() };
    Download { package, source: Source::new(&package, Some(source)), downloads: home.path().join("a/b/nvrtc") }
}

/// The files in `home`, but for the lock.
fn written(home: &TempDir) -> Vec<String> {
    let names = files::names_under(home.path()).into_iter().filter(|name| !name.ends_with(".lock"));
    names.map(|name| name.trim_start_matches("a/b/nvrtc/").to_owned()).collect()
}

#[track_caller]
fn assert_refused(pinned: &[u8], response: Response, cause: &str) {
    let (home, server) = (TempDir::new().unwrap(), serving(response));
    let result = download(pinned, &server.url(), &home).run(&Control::default(), &|_| {});
    assert!(matches!(&result, Err(Abort::Failed(it)) if it.message.contains(cause)), "{result:?}");
    assert_eq!(written(&home), [""; 0]);
}

#[test]
fn the_driver_and_the_host_choose_the_package() {
    // The first two paths on the server are from pip's logs in public repositories.
    let url =
        |arch, driver| Package::choose(arch, driver).map(|package| package.url().replacen(package::SERVER, "", 1));
    let cuda_12 = "/nvidia-cuda-nvrtc-cu12/\
                   nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-manylinux2010_x86_64.manylinux_2_12_x86_64.whl";
    let cuda_13 = "/nvidia-cuda-nvrtc/\
                   nvidia_cuda_nvrtc-13.0.88-py3-none-manylinux2010_x86_64.manylinux_2_12_x86_64.whl";
    assert_eq!([12, 13, 14].map(|driver| url("x86_64", driver).unwrap()), [cuda_12, cuda_13, cuda_13]);
    assert!(url("aarch64", 13).unwrap().ends_with("13.0.88-py3-none-manylinux2014_aarch64.manylinux_2_17_aarch64.whl"));
    assert_eq!([url("x86_64", 11), url("riscv64", 13)], [None, None]);
}

#[test]
fn a_mirror_may_redirect_and_its_password_is_not_shown() {
    let server = MockServer::start(|request| match &request.path[..] {
        "/storage" => Response::new(200, wheel()),
        _ => Response::new(302, "").with("location", "/storage"),
    });
    let home = TempDir::new().unwrap();
    let download = download(&wheel(), &(server.url().replace("//", "//me:secret@") + "/wheels/"), &home);
    download.run(&Control::default(), &|_| {}).unwrap();
    assert_eq!(server.requests()[0].path, format!("/wheels/{}", download.package.file_name()));
    assert_eq!(format!("http://{}", download.offer().source), server.url());
    assert_eq!(written(&home), INSTALLED);
    assert_eq!(fs::read_to_string(download.folder().join("libnvrtc.so.13")).unwrap(), LIBRARY);
}

#[test]
fn a_local_file_is_checked_too_and_replaces_what_an_earlier_run_left() {
    let (home, disk) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let from_folder = download(&wheel(), disk.path().to_str().unwrap(), &home);
    let file = disk.path().join(from_folder.package.file_name());
    for left in [from_folder.folder().join("libnvrtc.so.13"), from_folder.downloads.join(STAGING).join("half")] {
        files::create_parent(&left).and_then(|()| fs::write(&left, "damaged")).unwrap();
    }
    fs::write(&file, wheel()).unwrap();
    from_folder.run(&Control::default(), &|_| {}).unwrap();
    assert_eq!(written(&home), INSTALLED);

    fs::write(&file, vec![0; wheel().len()]).unwrap();
    let result = download(&wheel(), file.to_str().unwrap(), &home).run(&Control::default(), &|_| {});
    assert!(matches!(&result, Err(Abort::Failed(it)) if it.message.contains("hash")), "{result:?}");
    assert_eq!(fs::read_to_string(from_folder.folder().join("libnvrtc.so.13")).unwrap(), LIBRARY);
}

#[test]
fn a_wrong_cut_or_refused_download_installs_nothing() {
    let mut changed = wheel();
    changed[10] ^= 1;
    assert_refused(&wheel(), Response::new(200, changed), "the file's hash is");
    assert_refused(&wheel(), Response::new(200, wheel()).cut_at(100), "hung up");
    assert_refused(&wheel(), Response::new(200, &wheel()[..100]), "it has 100 bytes");
    assert_refused(&wheel(), Response::new(200, wheel().repeat(2)), "it has more than");
    assert_refused(&wheel(), Response::new(403, ""), "403 Forbidden");
    assert_refused(&wheel(), Response::new(302, "").with("location", "/again"), "too many redirects");
}

#[test]
fn a_cancelled_download_installs_nothing() {
    let (home, server, control) = (TempDir::new().unwrap(), serving(Response::new(200, wheel())), Control::default());
    let cancel_at_the_end = |event| {
        if matches!(event, Event::Progress(progress) if progress.done == progress.total) {
            control.cancel();
        }
    };
    let result = download(&wheel(), &server.url(), &home).run(&control, &cancel_at_the_end);
    assert!(matches!(result, Err(Abort::Cancelled)), "{result:?}");
    assert_eq!(written(&home), [""; 0]);
}

#[test]
fn cancelling_after_the_download_installs_nothing() {
    let (home, server, control) = (TempDir::new().unwrap(), serving(Response::new(200, wheel())), Control::default());
    let download = download(&wheel(), &server.url(), &home);
    let archive = download.fetch(&control, &|_| {}).unwrap();
    control.cancel();
    let result = download.install(&archive, &control);
    assert!(matches!(result, Err(Abort::Cancelled)), "{result:?}");
    assert_eq!(written(&home), [""; 0]);
}

#[test]
fn only_the_known_files_leave_the_archive() {
    let names = [LIBRARY, BUILTINS, LICENCE_FILE, "../../escaped", "out/escaped", "nvidia/cu13/lib/libcuda.so"];
    let (hostile, home) = (archive(&names, &["out"]), TempDir::new().unwrap());
    let server = serving(Response::new(200, hostile.clone()));
    download(&hostile, &server.url(), &home).run(&Control::default(), &|_| {}).unwrap();
    assert_eq!(written(&home), INSTALLED);

    for links in [&[BUILTINS][..], &[]] {
        let lacking = archive(&[LIBRARY, LICENCE_FILE], links);
        assert_refused(&lacking, Response::new(200, lacking.clone()), "has no file nvidia/cu13/lib/libnvrtc-builtins");
    }
}
