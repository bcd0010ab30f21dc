//! Where a package comes from: NVIDIA's server, a mirror, or a file on this machine.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use sconce_engine::Control;
use ureq::http::Request;

use super::Package;
use crate::{files, net, paths};

pub const VARIABLE: &str = "SCONCE_NVRTC_SOURCE";
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

pub enum Source {
    Url(String),
    File(PathBuf),
}

impl Source {
    /// `named` is the address or the path of the package, or of a folder that holds it. The default is NVIDIA's server.
    pub fn new(package: &Package, named: Option<&str>) -> Self {
        match named {
            None => Self::Url(package.url()),
            Some(url) if url.contains("://") && url.ends_with(".whl") => Self::Url(url.to_owned()),
            Some(url) if url.contains("://") => {
                Self::Url(format!("{}/{}", url.trim_end_matches('/'), package.file_name()))
            }
            Some(path) => {
                let path = paths::expand(path);
                Self::File(if path.is_dir() { path.join(package.file_name()) } else { path })
            }
        }
    }

    /// The server or the file, without any password that the address may hold.
    pub fn name(&self) -> String {
        match self {
            Self::Url(url) => {
                let after_scheme = url.split_once("://").map_or(&url[..], |(_, rest)| rest);
                after_scheme.rsplit('@').next().and_then(|rest| rest.split('/').next()).unwrap_or_default().to_owned()
            }
            Self::File(path) => path.display().to_string(),
        }
    }

    pub fn open(&self, control: &Control) -> io::Result<Box<dyn Read>> {
        let mut url = match self {
            Self::Url(url) => url.clone(),
            Self::File(path) => return Ok(Box::new(files::open_regular(path)?)),
        };
        for _ in 0..net::MAX_REDIRECTS {
            net::origin(&url)?;
            let response = net::send(Request::builder().uri(&url), (), LONGEST_SILENCE, control)?;
            match response.header("location").filter(|_| response.status.is_redirection()) {
                Some(location) => url = net::redirected(&url, location),
                None if response.status.is_success() => return Ok(Box::new(response)),
                None => return Err(io::Error::other(format!("the server answered {}", response.status))),
            }
        }
        Err(io::Error::other("there were too many redirects"))
    }
}
