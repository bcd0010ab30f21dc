//! Extracts the text of a PDF.
//!
//! A PDF only says where each glyph is drawn. `canvas` collects a page's glyphs and rules, `formulas` and `spans` join
//! them into runs of text, `grids` finds ruled tables, `columns` puts the rest in reading order, and `flow` writes it.

mod annotations;
mod canvas;
mod characters;
mod columns;
mod damage;
mod flow;
mod formulas;
mod grids;
mod hyphens;
mod spans;
mod tabular;

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};

use hayro_interpret::InterpreterCache;
use hayro_interpret::hayro_syntax::object::Dict;
use hayro_interpret::hayro_syntax::page::Page;
use hayro_interpret::hayro_syntax::{DecryptionError, LoadPdfError, Pdf};
use sconce_session::{Range, format};

use self::canvas::{Canvas, Layer};
use self::damage::Checker;
use super::{Document, Failure, TEXT_LIMIT, check_range};

/// What is wrong with a page. The order is that of the causes for refusing a document that has no good page.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Flaw {
    Damaged,
    Scanned,
    NoUnicode,
    Drawn,
    Recognized,
    Guessed,
}

pub fn extract(bytes: Vec<u8>, range: Option<Range>) -> Result<Document, Failure> {
    let is_cut_short = damage::is_cut_short(&bytes);
    let pdf = Pdf::new(bytes).map_err(|error| unopened(error, is_cut_short))?;
    let catalog: Dict = pdf.xref().get(pdf.xref().root_id()).unwrap_or_default();
    if catalog.get("NeedsRendering") == Some(true) {
        let reason = "it is an XFA form, which only Adobe's programs show; print it to PDF from one of them";
        return Err(Failure::NeedsScripts(reason.to_owned()));
    }
    let pages = pdf.pages();
    if pages.is_empty() {
        return Err(unopened(LoadPdfError::Invalid, is_cut_short));
    }
    let range = range.unwrap_or(Range { first: 1, last: None });
    let mut warnings = Vec::from_iter(check_range(range, pages.len(), "page")?);
    warnings.extend(damage::warning(&catalog, pages.len(), is_cut_short));
    if catalog.contains_key("Collection") {
        warnings.push("It is a portfolio of other files, whose text is left out.".to_owned());
    }

    let cache = InterpreterCache::new();
    let mut checker = Checker::default();
    let mut text = String::new();
    let mut has_text = false;
    let mut with_unknown_signs = Vec::new();
    let mut flaws: BTreeMap<Flaw, Vec<usize>> = BTreeMap::new();
    for (number, page) in (1..=range.last.unwrap_or(usize::MAX)).zip(pages.iter()).skip(range.first.saturating_sub(1)) {
        let read = panic::catch_unwind(AssertUnwindSafe(|| read_page(page, &cache, &mut checker)));
        let (body, flaw) = read.unwrap_or((String::new(), Some(Flaw::Damaged)));
        // A scanner's stamp or a page number on a scan is not the document's text.
        has_text |= !body.is_empty() && flaw != Some(Flaw::Scanned);
        if let Some(flaw) = flaw {
            flaws.entry(flaw).or_default().push(number);
        }
        if body.contains(characters::UNKNOWN) {
            with_unknown_signs.push(number);
        }
        let note = flaw.and_then(Flaw::note).map(|note| format!(": {note}")).unwrap_or_default();
        if pages.len() > 1 && !(body.is_empty() && note.is_empty()) {
            text += &format!("[page {number}{note}]\n");
        }
        if !body.is_empty() {
            text += &body;
            text += "\n\n";
        }
        if text.len() > TEXT_LIMIT {
            return Err(Failure::too_much_text());
        }
    }
    if !has_text {
        let is_whole = range.first <= 1 && range.last.is_none_or(|last| last >= pages.len());
        return Err(without_text(&flaws, is_cut_short, is_whole));
    }
    warnings.extend(flaws.iter().map(|(flaw, numbers)| flaw.warning(&page_list(numbers))));
    if !with_unknown_signs.is_empty() {
        let pages = page_list(&with_unknown_signs);
        warnings.push(format!("Some signs on {pages} have no Unicode, and stand as \u{FFFD}."));
    }
    Ok(Document {
        text: hyphens::resolve(text.trim_end()) + "\n",
        extracted_from: Some(format!("PDF, {}", format::plural(pages.len(), "page"))),
        warnings,
    })
}

fn read_page<'a>(page: &Page<'a>, cache: &InterpreterCache<'a>, checker: &mut Checker) -> (String, Option<Flaw>) {
    const DRAWING_PATHS: usize = 20;
    let canvas = Canvas::of(page, cache);
    let is_picture = canvas.picture_share() > 0.5;
    let is_illegible = canvas.unknown * 2 > canvas.glyphs;
    let flaw = if canvas.lacks_font || checker.is_damaged(page) {
        Some(Flaw::Damaged)
    } else if (is_picture && canvas.body_glyphs == 0 && canvas.invisible == 0)
        || (canvas.glyphs == 0 && canvas.picture_share() > 0.0)
    {
        Some(Flaw::Scanned)
    } else if is_illegible {
        Some(Flaw::NoUnicode)
    } else if canvas.glyphs == 0 && canvas.path_elements > DRAWING_PATHS {
        Some(Flaw::Drawn)
    } else if is_picture && canvas.invisible * 2 > canvas.glyphs {
        Some(Flaw::Recognized)
    } else {
        (canvas.guessed > 0).then_some(Flaw::Guessed)
    };
    let mut parts: Vec<_> = if is_illegible { Vec::new() } else { canvas.layers().into_iter().map(write).collect() };
    parts.push(annotations::texts(page, &parts.concat()).join("\n"));
    parts.retain(|part| !part.is_empty());
    (parts.join("\n\n"), flaw)
}

fn write(layer: Layer) -> String {
    let glyphs = formulas::assemble(layer.glyphs, &layer.rules);
    let rules = grids::Rules::new(&layer.rules);
    let spans = grids::extract_tables(spans::join(glyphs, &rules), &rules);
    flow::write(columns::in_reading_order(spans))
}

fn unopened(error: LoadPdfError, is_cut_short: bool) -> Failure {
    match error {
        LoadPdfError::Decryption(DecryptionError::PasswordProtected) => {
            Failure::Encrypted("it is an encrypted PDF that needs a password; save a copy without one".to_owned())
        }
        LoadPdfError::Decryption(_) => {
            Failure::Encrypted("it is a PDF that is encrypted in a way that sconce cannot read".to_owned())
        }
        LoadPdfError::Invalid if is_cut_short => {
            Failure::Damaged("it is a damaged PDF: its end is missing, as after an unfinished download".to_owned())
        }
        LoadPdfError::Invalid => Failure::Damaged("it is a damaged PDF: no page can be found in it".to_owned()),
    }
}

fn without_text(flaws: &BTreeMap<Flaw, Vec<usize>>, is_cut_short: bool, is_whole: bool) -> Failure {
    const ADVICE: &str = "run it through OCR first, such as with ocrmypdf";
    let subject = if is_whole { "it" } else { "that part of it" };
    match flaws.keys().next() {
        _ if is_cut_short => unopened(LoadPdfError::Invalid, true),
        Some(Flaw::Damaged) => {
            Failure::Damaged(format!("{subject} is a damaged PDF, and none of its text can be read"))
        }
        Some(Flaw::Scanned) => {
            Failure::Scanned(format!("{subject} is a scanned PDF, with pictures in place of text; {ADVICE}"))
        }
        Some(Flaw::Drawn) => Failure::Scanned(format!("{subject} is a PDF of drawings, with no text; {ADVICE}")),
        Some(_) => {
            Failure::Unreadable(format!("{subject} is a PDF whose fonts do not say which letters they draw; {ADVICE}"))
        }
        None => Failure::Empty(format!("{subject} is a PDF without text")),
    }
}

impl Flaw {
    /// What the model is told beside the page's number.
    fn note(self) -> Option<&'static str> {
        match self {
            Self::Damaged => Some("damaged"),
            Self::Scanned | Self::Drawn => Some("a picture, which is left out"),
            Self::NoUnicode => Some("its text cannot be read"),
            Self::Recognized | Self::Guessed => None,
        }
    }

    fn warning(self, pages: &str) -> String {
        match self {
            Self::Damaged => format!("It is damaged on {pages}, where text may be missing or wrong."),
            Self::Scanned => format!("It has a scanned page or a picture on {pages}. What that shows is left out."),
            Self::NoUnicode => {
                format!("The text of {pages} is left out: the fonts do not say which letters they draw.")
            }
            Self::Drawn => format!("It has only drawings on {pages}. What they show is left out."),
            Self::Recognized => format!("The text of {pages} was made from a scan by OCR, and may have errors."),
            Self::Guessed => format!("A font on {pages} does not name its letters, so they were read as ASCII."),
        }
    }
}

/// Such as `page 3` or `pages 1-4, 9`.
fn page_list(numbers: &[usize]) -> String {
    const RUNS_SHOWN: usize = 6;
    let runs: Vec<_> = numbers.chunk_by(|before, after| before + 1 == *after).collect();
    let name = |run: &&[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown = runs.iter().take(RUNS_SHOWN).map(name).collect::<Vec<_>>().join(", ");
    match runs.iter().skip(RUNS_SHOWN).map(|run| run.len()).sum::<usize>() {
        0 if numbers.len() == 1 => format!("page {shown}"),
        0 => format!("pages {shown}"),
        more => format!("pages {shown} and {more} more"),
    }
}
