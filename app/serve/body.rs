//! Reads a request's JSON, within limits of size and time.

use std::time::Duration;

use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{Request, StatusCode};
use sconce_session::format;
use serde_json::{Map, Value};

use super::refusal::Refusal;

const MOST_BYTES: usize = 32_000_000;
/// A parsed value takes some 40 times the bytes of the shortest JSON, so their number has a limit of its own.
const MOST_VALUES: usize = 1_000_000;
const READ_TIME: Duration = Duration::from_secs(60);

pub async fn read(request: Request<Incoming>) -> Result<Map<String, Value>, Refusal> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    // A web page can send a form's types without asking first, but not this one.
    let media_type = header(CONTENT_TYPE).and_then(|value| value.split(';').next()).unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case("application/json") {
        let hint = "Send the header `Content-Type: application/json`.";
        return Err(Refusal::invalid("Content-Type", "The body is not declared as JSON.", hint)
            .with(StatusCode::UNSUPPORTED_MEDIA_TYPE));
    }
    if header(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        let hint = "Turn the client's compression off.";
        return Err(Refusal::invalid("Content-Encoding", "The body is compressed.", hint)
            .with(StatusCode::UNSUPPORTED_MEDIA_TYPE));
    }
    let too_large = |limit: String| {
        let message = format!("It is over the limit of {limit}.");
        Refusal::invalid("body", message, "Send less text, or fewer or smaller pictures.")
            .with(StatusCode::PAYLOAD_TOO_LARGE)
    };
    let too_long = || too_large(format::bytes(MOST_BYTES as u64));
    if request.body().size_hint().lower() > MOST_BYTES as u64 {
        return Err(too_long());
    }
    let bytes = match tokio::time::timeout(READ_TIME, Limited::new(request.into_body(), MOST_BYTES).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_long()),
        Ok(Err(error)) => return Err(Refusal::invalid("body", format!("It broke off: {error}."), "Send it again.")),
        Err(_) => {
            let message = format!("It did not arrive within {} seconds.", READ_TIME.as_secs());
            return Err(Refusal::invalid("body", message, "Send it again.").with(StatusCode::REQUEST_TIMEOUT));
        }
    };
    if separators(&bytes) > MOST_VALUES {
        return Err(too_large(format!("{} JSON values", format::count(MOST_VALUES))));
    }
    // A file that Windows saved, and that curl sends as it is, may start with a BOM.
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if is_damaged {
        return Err(Refusal::invalid("body", format!("It is not valid {}.", encoding.name()), "Send it as UTF-8."));
    }
    serde_json::from_str(&text)
        .map_err(|error| Refusal::invalid("body", format!("It is not a JSON object: {error}."), "Correct the JSON."))
}

/// Counts the commas and opening brackets outside strings. Each value but the first follows one.
fn separators(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}
