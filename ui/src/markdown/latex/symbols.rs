//! The characters that TeX's commands, fonts and accents stand for.

use pulldown_latex::event::{Content, DelimiterType, Event};
use pulldown_latex::{Parser, Storage};

use super::node::{Class, Node};

/// The symbol of a command that takes no argument, such as `alpha`.
pub fn named(name: &str) -> Option<Node> {
    let (text, class) = match name {
        // pulldown-latex lacks these, or gives them characters that few terminal fonts have or that overflow a cell.
        "mu" => ("μ", Class::Ordinary),
        "varnothing" => ("∅", Class::Ordinary),
        "dots" => ("…", Class::Ordinary),
        "cdot" => ("·", Class::Binary),
        "ast" => ("∗", Class::Binary),
        "perp" => ("⊥", Class::Relation),
        "asymp" => ("≍", Class::Relation),
        "leqslant" => ("≤", Class::Relation),
        "geqslant" => ("≥", Class::Relation),
        "implies" | "Longrightarrow" => ("⇒", Class::Relation),
        "impliedby" | "Longleftarrow" => ("⇐", Class::Relation),
        "iff" | "Longleftrightarrow" => ("⇔", Class::Relation),
        "longrightarrow" => ("→", Class::Relation),
        "longleftarrow" => ("←", Class::Relation),
        "longleftrightarrow" => ("↔", Class::Relation),
        "longmapsto" => ("↦", Class::Relation),
        "colon" => (":", Class::Punctuation),
        "vert" => ("|", Class::Bar),
        "|" | "Vert" => ("‖", Class::Bar),
        "lvert" => ("|", Class::Open),
        "rvert" => ("|", Class::Close),
        "lVert" => ("‖", Class::Open),
        "rVert" => ("‖", Class::Close),
        "mod" | "bmod" => (" mod ", Class::Binary),
        "argmax" | "argmin" => (name, Class::Function),
        _ => return from_table(name),
    };
    Some(Node::symbol(text, class))
}

/// Looks a command up in pulldown-latex. It is given no more than that, since its parser takes the rest of a line after
/// `%` for a comment, drops the scripts of `\sideset`, lacks `\boxed`, and recurses without a limit.
fn from_table(name: &str) -> Option<Node> {
    if !name.is_ascii() {
        return None;
    }
    let (command, storage) = (format!("\\{name}"), Storage::new());
    let events: Vec<Event> = Parser::new(&command, &storage).collect::<Result<_, _>>().ok()?;
    let [Event::Content(content)] = events[..] else { return None };
    Some(match content {
        Content::Function(name) => Node::symbol(name, Class::Function),
        Content::Ordinary { content, .. } => Node::symbol(content, Class::Ordinary),
        Content::LargeOp { content, .. } => Node::symbol(content, Class::Large),
        Content::BinaryOp { content, .. } => Node::symbol(content, Class::Binary),
        Content::Relation { content, .. } => {
            Node::symbol(str::from_utf8(content.encode_utf8_to_buf(&mut [0; 8])).ok()?, Class::Relation)
        }
        Content::Delimiter { content, ty: DelimiterType::Open, .. } => Node::symbol(content, Class::Open),
        Content::Delimiter { content, ty: DelimiterType::Close, .. } => Node::symbol(content, Class::Close),
        Content::Delimiter { content, .. } => Node::symbol(content, Class::Relation),
        Content::Text(_) | Content::Number(_) | Content::Punctuation(_) => return None,
    })
}

/// The symbol of a character that was typed as it is.
pub fn typed(c: char) -> Option<Node> {
    Some(match c {
        '-' => Node::symbol('−', Class::Binary),
        '*' => Node::symbol('∗', Class::Binary),
        '+' | '−' | '±' | '∓' | '×' | '·' | '÷' | '∪' | '∩' | '∧' | '∨' => {
            Node::symbol(c, Class::Binary)
        }
        '=' | '<' | '>' | ':' | '≤' | '≥' | '≠' | '≈' | '≡' | '→' | '⇒' | '∈' => {
            Node::symbol(c, Class::Relation)
        }
        '(' | '[' => Node::symbol(c, Class::Open),
        ')' | ']' => Node::symbol(c, Class::Close),
        '|' => Node::symbol(c, Class::Bar),
        ',' | ';' => Node::symbol(c, Class::Punctuation),
        '0'..='9' => Node::symbol(c, Class::Number),
        '~' => Node::Space(1),
        '#' | '$' | '%' | '&' | '{' | '}' | '^' | '_' | '\'' => return None,
        _ if c.is_control() => return None,
        _ => Node::symbol(c, Class::Ordinary),
    })
}

/// Whether a display puts the scripts of this operator under and over it.
pub fn takes_limits(symbol: &str) -> bool {
    let names = ["lim", "lim inf", "lim sup", "max", "min", "sup", "inf", "argmax", "argmin", "arg max", "arg min"];
    names.contains(&symbol) || symbol.starts_with(|c| "∑∏∐⋁⋀⋃⋂⨄⨁⨂⨀⨆".contains(c))
}

/// The relation that `\not` makes of `relation`.
pub fn negated(relation: &str) -> Option<char> {
    let mut pairs = "=<>≤≥≡∼≈≅∈∋⊂⊃⊆⊇∣|∥→⇒⇔∃".chars().zip("≠≮≯≰≱≢≁≉≇∉∌⊄⊅⊈⊉∤∤∦↛⇏⇎∄".chars());
    pairs.find(|(plain, _)| relation.chars().eq([*plain])).map(|(_, negated)| negated)
}

/// The combining character of an accent's command.
pub fn accent(name: &str) -> Option<char> {
    Some(match name {
        "grave" => '\u{300}',
        "acute" => '\u{301}',
        "hat" | "widehat" => '\u{302}',
        "tilde" | "widetilde" => '\u{303}',
        "bar" | "overline" => '\u{304}',
        "breve" => '\u{306}',
        "dot" => '\u{307}',
        "ddot" => '\u{308}',
        "mathring" => '\u{30a}',
        "check" => '\u{30c}',
        "underline" => '\u{332}',
        "vec" | "overrightarrow" => '\u{20d7}',
        _ => return None,
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Font {
    Plain,
    Bold,
    Script,
    Fraktur,
    DoubleStruck,
}

impl Font {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "mathrm" | "mathit" | "mathsf" | "mathtt" | "mathnormal" => Self::Plain,
            "mathbf" | "boldsymbol" | "bm" | "pmb" => Self::Bold,
            "mathcal" | "mathscr" => Self::Script,
            "mathfrak" => Self::Fraktur,
            "mathbb" => Self::DoubleStruck,
            _ => return None,
        })
    }

    /// The form of `c` among Unicode's mathematical alphabets, or `c` if it has none.
    pub fn styled(self, c: char) -> char {
        // Each alphabet has A to Z and then a to z, with holes for the letters that Unicode already had.
        let (first, holes, older) = match self {
            Self::Plain => return c,
            Self::Bold => (0x1d400, "ϵϑϕ", "𝛜𝛝𝛟"),
            Self::Script => (0x1d49c, "BEFHILMRego", "ℬℰℱℋℐℒℳℛℯℊℴ"),
            Self::Fraktur => (0x1d504, "CHIRZ", "ℭℌℑℜℨ"),
            Self::DoubleStruck => (0x1d538, "CHNPQRZ", "ℂℍℕℙℚℝℤ"),
        };
        if let Some((_, letter)) = holes.chars().zip(older.chars()).find(|(hole, _)| *hole == c) {
            return letter;
        }
        let (start, from) = match (self, c) {
            (_, 'A'..='Z') => (first, 'A'),
            (_, 'a'..='z') => (first + 26, 'a'),
            (Self::Bold, 'Α'..='Ω') => (0x1d6a8, 'Α'),
            (Self::Bold, 'α'..='ω') => (0x1d6c2, 'α'),
            (Self::Bold, '0'..='9') => (0x1d7ce, '0'),
            (Self::DoubleStruck, '0'..='9') => (0x1d7d8, '0'),
            _ => return c,
        };
        char::from_u32(start + u32::from(c) - u32::from(from)).unwrap_or(c)
    }
}
