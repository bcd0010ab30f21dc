//! kitty's graphics protocol. A picture is sent once, and is then placed by its id. With `q=2` no command is answered.

use std::ops::Range;

/// The most bytes of base64 that one command may carry.
const CHUNK: usize = 4096;

/// Sends a PNG, which is in base64, without showing it.
pub fn transmit(id: u32, png: &str) -> String {
    let command = |start: usize| {
        let end = png.len().min(start + CHUNK);
        let keys = if start == 0 { format!("a=t,f=100,i={id},") } else { String::new() };
        format!("\x1b_G{keys}q=2,m={};{}\x1b\\", u8::from(end < png.len()), &png[start..end])
    };
    (0..png.len()).step_by(CHUNK).map(command).collect()
}

/// Shows these rows of a picture's pixels in so many cells at the cursor, which stays where it is.
pub fn place(id: u32, pixels: Range<u32>, columns: u16, rows: u16) -> String {
    format!("\x1b_Ga=p,i={id},y={},h={},c={columns},r={rows},C=1,q=2\x1b\\", pixels.start, pixels.len())
}

/// Takes a picture off the screen, wherever it is placed.
pub fn hide(id: u32) -> String {
    format!("\x1b_Ga=d,d=i,i={id},q=2\x1b\\")
}

/// Takes a picture off the screen, and frees the terminal's copy of it.
pub fn free(id: u32) -> String {
    format!("\x1b_Ga=d,d=I,i={id},q=2\x1b\\")
}
