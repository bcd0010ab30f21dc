//! Where a redirect leads, and whether that is still the same server.

use std::io;

use ureq::http::Uri;

/// The origin of `url`: its scheme, host and port, in one canonical spelling.
pub fn origin(url: &str) -> io::Result<String> {
    let origin = url.parse::<Uri>().ok().and_then(|uri| {
        let usual_port = match uri.scheme_str()? {
            "http" => 80,
            "https" => 443,
            _ => return None,
        };
        Some(format!("{}://{}:{}", uri.scheme()?, uri.host()?.to_lowercase(), uri.port_u16().unwrap_or(usual_port)))
    });
    origin.ok_or_else(|| io::Error::other("an address does not start with http:// or https://"))
}

/// The address that a `Location` header stands for. Dot segments are left to the server.
pub fn redirected(from: &str, location: &str) -> String {
    let page = from.split('?').next().unwrap_or_default();
    let (scheme, rest) = page.split_once("://").unwrap_or_default();
    let has_scheme = location.split(['/', '?']).next().is_some_and(|start| start.contains(':'));
    match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{}{location}", rest.split('/').next().unwrap_or_default()),
        [b'?', ..] => format!("{page}{location}"),
        _ => format!("{scheme}://{}/{location}", rest.rsplit_once('/').map_or(rest, |(folder, _)| folder)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The examples are from section 5.4.1 of RFC 3986.
    #[test]
    fn a_location_may_be_relative() {
        for (location, expected) in [
            ("g:h", "g:h"),
            ("g", "http://a/b/c/g"),
            ("/g", "http://a/g"),
            ("//g", "http://g"),
            ("?y", "http://a/b/c/d;p?y"),
            ("g?y", "http://a/b/c/g?y"),
        ] {
            assert_eq!(redirected("http://a/b/c/d;p?q", location), expected);
        }
    }

    #[test]
    fn only_the_same_scheme_host_and_port_are_the_same_server() {
        let is_home = |url| origin(url).ok() == origin("https://hub.test").ok();
        assert!(["https://HUB.test/a", "https://hub.test:443/a"].into_iter().all(is_home));
        let others =
            ["http://hub.test", "http://hub.test:443", "https://hub.test:8", "https://cdn.hub.test", "file:///a"];
        assert!(!others.into_iter().chain(["https://hub.test.example", "https://hub.test@example"]).any(is_home));
    }
}
