//! The plain notation for formulas and lists that all formats share, such as `x^2` and `(a+b)/c`.

/// Writes a superscript with `^` as the `mark`, or a subscript with `_`.
pub fn script(mark: char, text: &str) -> String {
    let text = text.trim();
    match text.chars().count() {
        0 => String::new(),
        // These signs are raised by nature.
        _ if text.chars().all(|c| "′″®™©°†‡".contains(c)) => text.to_owned(),
        1 => format!("{mark}{text}"),
        _ => format!("{mark}{{{text}}}"),
    }
}

/// Whether `text` is the suffix of an English ordinal, which word processors raise unasked.
pub fn is_ordinal_suffix(before: &str, text: &str) -> bool {
    before.ends_with(|c: char| c.is_ascii_digit()) && ["st", "nd", "rd", "th"].contains(&text.trim())
}

pub fn fraction(numerator: &str, denominator: &str) -> String {
    format!("({}/{})", operand(numerator), operand(denominator))
}

pub fn root(degree: &str, radicand: &str) -> String {
    match degree.trim() {
        "" => format!("√({})", radicand.trim()),
        degree => format!("{}^(1/{})", operand(radicand), operand(degree)),
    }
}

/// Puts parentheses around anything but a number or a single sign.
fn operand(text: &str) -> String {
    let text = text.trim();
    let is_atom = text.chars().count() == 1 || text.chars().all(|c| c.is_ascii_digit());
    if is_atom { text.to_owned() } else { format!("({text})") }
}

/// Writes a list's counter in a style that HTML's `type` attribute names: `a`, `A`, `i`, `I`, or else digits.
pub fn counter(number: i64, style: &str) -> String {
    let text = match style {
        "a" | "A" if (1..=26).contains(&number) => char::from(b'a' + number as u8 - 1).to_string(),
        "i" | "I" if (1..4000).contains(&number) => roman(number),
        _ => number.to_string(),
    };
    if matches!(style, "A" | "I") { text.to_uppercase() } else { text }
}

fn roman(mut number: i64) -> String {
    let values = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1];
    let numerals = ["m", "cm", "d", "cd", "c", "xc", "l", "xl", "x", "ix", "v", "iv", "i"];
    let mut text = String::new();
    for (value, numeral) in values.into_iter().zip(numerals) {
        text += &numeral.repeat((number / value) as usize);
        number %= value;
    }
    text
}

/// Writes a link as Markdown, or as its address alone if that is also its text.
pub fn link(text: &str, address: &str) -> String {
    let label = text.trim();
    let bare = address.strip_prefix("mailto:").unwrap_or(address);
    if label.is_empty() || label.contains('\n') || label.trim_end_matches('/') == bare.trim_end_matches('/') {
        return text.to_owned();
    }
    text.replacen(label, &format!("[{label}]({address})"), 1)
}

/// The character that a code of the Symbol or Wingdings font stands for. Word stores them from U+F000 on.
pub fn symbol(code: char, font: &str) -> Option<char> {
    const GREEK_CAPITALS: &str = "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ";
    const GREEK: &str = "αβχδεφγηιϕκλμνοπθρστυϖωξψζ";
    const FROM_A1: &str = "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑";
    let code = u8::try_from(u32::from(code) & !0xF000).ok()?;
    match (font, code) {
        ("Symbol", b'A'..=b'Z') => GREEK_CAPITALS.chars().nth(usize::from(code - b'A')),
        ("Symbol", b'a'..=b'z') => GREEK.chars().nth(usize::from(code - b'a')),
        ("Symbol", 0xA1..) => FROM_A1.chars().nth(usize::from(code - 0xA1)),
        ("Symbol", b' ' | b'!' | b'%' | b'(' | b')' | b'+'..=b'?' | b'[' | b']' | b'{'..=b'}') => Some(code.into()),
        ("Wingdings", 0x6C | 0x6E | 0x76 | 0x9F | 0xA7 | 0xD8) => Some('•'),
        ("Wingdings", 0x6F | 0x71 | 0xA8) => Some('☐'),
        ("Wingdings", 0x4A) => Some('☺'),
        ("Wingdings", 0xE0 | 0xE8) => Some('→'),
        ("Wingdings", 0xFB) => Some('✗'),
        ("Wingdings", 0xFC) => Some('✓'),
        ("Wingdings", 0x78 | 0xFD | 0xFE) => Some('☒'),
        _ => None,
    }
}
