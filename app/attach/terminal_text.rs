//! Reduces what a program wrote for a terminal to the text that the terminal would be left with.

use std::str::Chars;

/// Removes escape sequences and control characters. A line that was written over, as a progress bar is, keeps only its
/// last state.
pub fn plain(output: &str) -> String {
    output.split('\n').map(plain_line).collect::<Vec<_>>().join("\n")
}

fn plain_line(written: &str) -> String {
    let mut line = String::new();
    // Whether the cursor has gone back to the first column, so that the next character replaces the line.
    let mut has_returned = false;
    let mut chars = written.chars();
    while let Some(c) = chars.next() {
        match c {
            '\r' => has_returned = true,
            '\x08' => _ = line.pop(),
            '\x1b' => match skip_sequence(&mut chars) {
                "[G" | "[0G" | "[1G" => has_returned = true,
                "[K" | "[0K" if has_returned => line.clear(),
                "[2K" => line.clear(),
                _ => {}
            },
            _ if c.is_control() && c != '\t' => {}
            _ => {
                if std::mem::take(&mut has_returned) {
                    line.clear();
                }
                line.push(c);
            }
        }
    }
    line
}

/// Consumes and returns the sequence that follows an escape character, as ECMA-48 delimits it.
fn skip_sequence<'a>(chars: &mut Chars<'a>) -> &'a str {
    let rest = chars.as_str();
    let through_final_byte = |start: usize, last_inner_byte: u8| {
        let end = start + rest.bytes().skip(start).take_while(|byte| (b' '..=last_inner_byte).contains(byte)).count();
        end + usize::from(rest.as_bytes().get(end).is_some_and(u8::is_ascii_graphic))
    };
    let length = match rest.as_bytes().first() {
        Some(b'[') => through_final_byte(1, b'?'),
        // A string, such as a title or a link's address, ends at a bell or at the next sequence.
        Some(b']' | b'P' | b'X' | b'^' | b'_') => rest.find(['\x07', '\x1b']).unwrap_or(1),
        _ => through_final_byte(0, b'/'),
    };
    *chars = rest[length..].chars();
    &rest[..length]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colors_links_and_progress_leave_their_text() {
        for (written, expected) in [
            ("\x1b[1m\x1b[38;5;9merror\x1b[0m: x\x1b[K\r\n\tnext\n", "error: x\n\tnext\n"),
            ("\x1b]8;;file:///a\x1b\\a.txt\x1b]8;;\x07 \x1b(B\x1b[mé", "a.txt é"),
            ("Receiving  10%\rReceiving 100%\r\ndone", "Receiving 100%\ndone"),
            ("Building 1/2\r\x1b[K\n⠋ wait\x1b[1Gok", "\nok"),
            ("N\x08NA\x08A _\x08x", "NA x"),
            ("a\x1b]never ended\nb\x1b[3\nc\x1bé\x1b", "anever ended\nb\ncé"),
        ] {
            assert_eq!(plain(written), expected, "{written:?}");
        }
    }

    #[test]
    fn no_control_character_survives() {
        let pieces = ["\x1b", "[", "]", "\x07", "\r", "\n", "\x08", "é", "1;", "m", "K", "\\", "\u{9b}", "P", " "];
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let written: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let text = plain(&written);
            assert_eq!(text.matches(char::is_control).count(), written.matches('\n').count(), "{written:?}");
        }
    }
}
