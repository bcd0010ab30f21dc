//! Turns what a PDF says about a glyph into ordinary text.

use encoding_rs::UTF_8;
use unicode_normalization_alignments::UnicodeNormalization;

use crate::documents::notation;

pub const UNKNOWN: &str = "\u{FFFD}";

/// Spells out ligatures and presentation forms. Returns `None` for a code that stands for no character.
pub fn plain(text: &str) -> Option<String> {
    let mut plain = String::new();
    for character in text.chars() {
        match character {
            _ if character.is_whitespace() => plain.push(' '),
            '\u{AD}' | '\u{2010}' => plain.push('-'),
            '\u{200B}' | '\u{FEFF}' => {}
            // Ligatures, Arabic's joined forms, radicals that stand in for Chinese characters, and italic letters.
            '\u{FB00}'..='\u{FDFF}'
            | '\u{FE70}'..='\u{FEFC}'
            | '\u{2F00}'..='\u{2FD5}'
            | '\u{1D434}'..='\u{1D467}'
            | '\u{210E}'
            | '\u{1D6E2}'..='\u{1D71B}' => plain.extend(character.to_string().nfkc().map(|(it, _)| it)),
            // Adobe's codes for the pieces of tall brackets.
            '\u{F8E5}'..='\u{F8FE}' => {
                plain.extend("‾⏐⎯®©™⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪⎮⎞⎟⎠⎤⎥⎦⎫⎬⎭".chars().nth(character as usize - 0xF8E5))
            }
            // Word's bullets. The font's name is not known here, and in Symbol the other codes are rare.
            '\u{F0A7}' | '\u{F0A8}' | '\u{F0B7}' | '\u{F0D8}' | '\u{F0FC}' => plain.push('•'),
            '\u{F020}'..='\u{F03F}' => plain.push(notation::symbol(character, "Symbol")?),
            '\u{E000}'..='\u{F8FF}' | '\u{FFFD}' => return None,
            _ if character.is_control() => return None,
            _ => plain.push(character),
        }
    }
    // A line is put together from left to right, and its right-to-left parts are reversed at the end.
    let is_reversed = plain.contains(is_right_to_left) && !plain.contains(|c: char| c.is_ascii_alphanumeric());
    Some(if is_reversed { plain.chars().rev().collect() } else { plain })
}

/// The sign at a code of TeX's font of large signs, whose glyph names are in no standard list.
pub fn tex_extension(code: u32) -> Option<char> {
    const SIGNS: &str = "()[]⌊⌋⌈⌉{}⟨⟩|‖/\\()()[]⌊⌋⌈⌉{}⟨⟩/\\()[]⌊⌋⌈⌉{}⟨⟩/\\/\\⎛⎞⎡⎤⎣⎦⎢⎥⎧⎫⎩⎭⎨⎬⎪⏐\
                         ⎝⎠⎜⎟⟨⟩⨆⨆∮∮⨀⨀⨁⨁⨂⨂∑∏∫⋃⋂⨄⋀⋁∑∏∫⋃⋂⨄⋀⋁∐∐ˆˆˆ˜˜˜[]⌊⌋⌈⌉{}√√√√√⏐⏐‖↑↓    ⇑⇓";
    SIGNS.chars().nth(code as usize)
}

/// The text at a code of one of TeX's bitmap fonts, which name no glyph.
pub fn tex_text(code: u32) -> Option<String> {
    const LIGATURES: [&str; 5] = ["ff", "fi", "fl", "ffi", "ffl"];
    match code {
        11..=15 => Some(LIGATURES[code as usize - 11].to_owned()),
        27..=31 => Some(LIGATURES[code as usize - 27].to_owned()),
        16 | 17 => Some("\"".to_owned()),
        21 | 22 => Some("–".to_owned()),
        32..=126 => char::from_u32(code).map(String::from),
        _ => None,
    }
}

pub fn is_dingbat(character: char) -> bool {
    matches!(character, '①'..='⑩' | '\u{25A0}'..='\u{27BF}')
}

/// The combining mark for an accent that is drawn as a glyph of its own.
pub fn combining_accent(text: &str) -> Option<char> {
    const SPACING: &str = "`´ˆ˜¯˘˙¨˚˝ˇ¸˛";
    const COMBINING: &str =
        "\u{300}\u{301}\u{302}\u{303}\u{304}\u{306}\u{307}\u{308}\u{30A}\u{30B}\u{30C}\u{327}\u{328}";
    let accent: char = text.parse().ok()?;
    if matches!(accent, '\u{300}'..='\u{36F}' | '\u{20D7}') {
        return Some(accent);
    }
    SPACING.chars().zip(COMBINING.chars()).find_map(|(spacing, mark)| (spacing == accent).then_some(mark))
}

pub fn accented(base: &str, mark: char) -> String {
    format!("{}{mark}", base.replace('ı', "i")).nfc().map(|(character, _)| character).collect()
}

/// Decodes a string that is meant for people. Without a byte order mark, it is in PDFDocEncoding.
pub fn text_string(bytes: &[u8]) -> String {
    const FROM_80: &str = "•†‡…—–ƒ⁄‹›−‰„“”‘’‚™ﬁﬂŁŒŠŸŽıłœšž\u{FFFD}€";
    if encoding_rs::Encoding::for_bom(bytes).is_some() {
        return UTF_8.decode(bytes).0.replace('\r', "\n").replace('\0', "");
    }
    let character = |byte: u8| FROM_80.chars().nth(usize::from(byte).wrapping_sub(0x80)).unwrap_or(byte.into());
    bytes.iter().map(|&byte| character(byte)).collect::<String>().replace('\r', "\n").replace('\0', "")
}

/// Whether the character is of a script that puts no spaces between words.
pub fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{2E80}'..='\u{30FF}' | '\u{3400}'..='\u{9FFF}' | '\u{FF00}'..='\u{FF9F}')
}

fn is_right_to_left(character: char) -> bool {
    matches!(character, '\u{590}'..='\u{8FF}') && !character.is_numeric()
}

/// Puts a line that was read from left to right into the order in which it is typed.
pub fn logical_order(line: String) -> String {
    let right_to_left = line.chars().filter(|&character| is_right_to_left(character)).count();
    if right_to_left == 0 {
        return line;
    }
    let is_left_to_right = |character: char| character.is_alphanumeric() && !is_right_to_left(character);
    let mut characters: Vec<char> = line.chars().collect();
    if right_to_left * 2 > characters.iter().filter(|character| character.is_alphabetic()).count() {
        characters.reverse();
        reverse_runs(&mut characters, is_left_to_right, is_right_to_left);
    } else {
        reverse_runs(&mut characters, is_right_to_left, is_left_to_right);
    }
    characters.into_iter().collect()
}

/// Reverses each run that starts and ends with a character of one direction, and has none of the other.
fn reverse_runs(characters: &mut [char], is_own: impl Fn(char) -> bool, is_other: impl Fn(char) -> bool) {
    for run in characters.split_mut(|&character| is_other(character)) {
        let first = run.iter().position(|&character| is_own(character));
        let last = run.iter().rposition(|&character| is_own(character));
        if let (Some(first), Some(last)) = (first, last) {
            run[first..=last].reverse();
        }
    }
}
