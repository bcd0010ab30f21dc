//! Unicode's raised and lowered characters. Those that common terminal fonts lack are left out.

const RAISED: [&str; 2] = [
    "0123456789+−=()abcdefghijklmnoprstuvwxyzABDEGHIJKLMNOPRTUW",
    "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖʳˢᵗᵘᵛʷˣʸᶻᴬᴮᴰᴱᴳᴴᴵᴶᴷᴸᴹᴺᴼᴾᴿᵀᵁᵂ",
];
const LOWERED: [&str; 2] = ["0123456789+−=()aehijklmnoprstuvx", "₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎ₐₑₕᵢⱼₖₗₘₙₒₚᵣₛₜᵤᵥₓ"];

pub(crate) fn superscript(c: char) -> Option<char> {
    find(RAISED, c)
}

pub(crate) fn subscript(c: char) -> Option<char> {
    find(LOWERED, c)
}

fn find([plain, moved]: [&str; 2], c: char) -> Option<char> {
    plain.chars().zip(moved.chars()).find(|(plain, _)| *plain == c).map(|(_, moved)| moved)
}
