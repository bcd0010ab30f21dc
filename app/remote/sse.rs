//! Server-sent events, as far as chat completions use them.

use std::io::{self, BufRead, Read};

const EVENT_LIMIT: usize = 4_000_000;

/// The data of the next event that has any, or none at the end of the stream.
pub fn next_data(stream: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut data = String::new();
    loop {
        let mut line = String::new();
        let room = EVENT_LIMIT.saturating_sub(data.len());
        let length = stream.take(room as u64).read_line(&mut line)?;
        if length == room {
            return Err(io::Error::other(format!("an event is over the limit of {EVENT_LIMIT} bytes")));
        }
        if let Some(value) = line.trim_start_matches('\u{feff}').strip_prefix("data:") {
            data.push_str(value);
        } else if line.trim().is_empty() && !data.trim().is_empty() {
            return Ok(Some(data.trim().to_owned()));
        } else if length == 0 {
            return Ok(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_split_at_blank_lines() {
        let mut stream = ": ping\r\n\r\nevent: x\r\ndata: a\r\n\r\ndata:\n\ndata:[b,\ndata:c]\n\ndata: d".as_bytes();
        let events: Vec<_> = std::iter::from_fn(|| next_data(&mut stream).unwrap()).collect();
        assert_eq!(events, ["a", "[b,\nc]", "d"]);
    }

    #[test]
    fn an_endless_event_is_refused() {
        let error = next_data(&mut io::BufReader::new(io::repeat(b'x'))).unwrap_err();
        assert!(error.to_string().contains("over the limit"));
    }
}
