//! The model picker: one list of every model there is to choose.

mod rows;

use std::collections::HashMap;

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::style::Style;
use sconce_protocol::{Device, Diagnostic};
use sconce_session::{ModelEntry, Place, Settings, Verdict};

pub(crate) use self::rows::verdict_span;
use self::rows::{SEES, columns, describe};
use super::{Page, field_row, list_row, list_step, moved};
use crate::cards::{self, LoadedModel};
use crate::command::unquoted;
use crate::editor::Editor;
use crate::format::{bytes, count, dotted};
use crate::text::{Sheet, Span};
use crate::theme::{ColorRole, Theme};

/// The words of a filter that find the models that can see.
const SEEING_WORDS: [&str; 3] = ["sees", "vision", "pictures"];
const DETAIL_ROWS: usize = 4;
/// The widest that the welcome's lines get.
const WELCOME_WIDTH: usize = 100;

#[derive(Default)]
pub(crate) struct Picker {
    pub filter: Editor,
    /// Why the last choice came to nothing.
    pub problem: Option<Diagnostic>,
    /// The models, which are unset until they have been listed.
    models: Option<Vec<ModelEntry>>,
    free_bytes: Option<u64>,
    /// The model whose other quantizations are on show, and those once they have come.
    variants: Option<(String, Option<Vec<ModelEntry>>)>,
    /// Whether `variants` are quantized copies that have yet to be written, and not downloads.
    offers_copies: bool,
    /// The chosen row, which is unset until a key moves it.
    chosen: Option<usize>,
    /// Models that could not be had, and are no longer recommended.
    refused: Vec<String>,
    /// Whether sconce started with this picker, because it had no model to open.
    is_first_screen: bool,
}

pub(crate) enum Choice {
    Stay,
    /// The key is for the filter.
    Type,
    Close,
    Load(String),
    Quantizations(String),
    /// The user wants the `copy` of the float model `source` written in this `format`, and then loaded.
    Quantize {
        source: String,
        format: String,
        copy: String,
    },
    /// The user wants this remembered path off the list.
    Forget(String),
}

enum Item<'a> {
    /// The filter itself, as a Hub id or a path.
    Typed(&'a str),
    Model(&'a ModelEntry),
}

impl Item<'_> {
    fn entry(&self) -> Option<&ModelEntry> {
        match self {
            Self::Typed(_) => None,
            Self::Model(entry) => Some(entry),
        }
    }

    fn name(&self) -> String {
        match self {
            // A terminal quotes the path of a file that is dropped on it.
            Self::Typed(text) => unquoted(text),
            Self::Model(entry) => entry.name.clone(),
        }
    }
}

impl Picker {
    pub fn first_screen() -> Self {
        Self { is_first_screen: true, ..Self::default() }
    }

    pub fn listed(&mut self, mut entries: Vec<ModelEntry>, free_bytes: Option<u64>) {
        entries.sort_by_key(|entry| entry.place);
        // A row keeps what its headers told until they have been read again, so that it does not blink.
        let examined = self.models.take().into_iter().flatten().filter(|known| known.report.is_some());
        let mut examined: HashMap<_, _> = examined.map(|known| (known.name.clone(), known)).collect();
        for entry in entries.iter_mut().filter(|entry| entry.place == Place::Local && entry.verdict.is_none()) {
            if let Some(known) = examined.remove(&entry.name) {
                *entry = known;
            }
        }
        (self.models, self.free_bytes) = (Some(entries), free_bytes);
    }

    pub fn examined(&mut self, entry: ModelEntry) {
        if let Some(known) = self.models.iter_mut().flatten().find(|known| known.name == entry.name) {
            *known = entry;
        }
    }

    pub fn quantizations(&mut self, of: &str, found: Result<Vec<ModelEntry>, Diagnostic>) {
        match (self.variants.as_mut().filter(|(asked, _)| asked == of && !self.offers_copies), found) {
            (Some((_, variants)), Ok(found)) => *variants = Some(found),
            (Some(_), Err(problem)) => (self.variants, self.problem) = (None, Some(problem)),
            (None, _) => {}
        }
    }

    /// Stops recommending a model. The next best is then offered, unless a key has chosen another.
    pub fn pass_over(&mut self, name: &str) {
        self.refused.push(name.to_owned());
    }

    pub fn filter_changed(&mut self) {
        (self.chosen, self.variants, self.offers_copies) = (None, None, false);
    }

    pub fn key(&mut self, key: KeyEvent) -> Choice {
        self.problem = None;
        let items = self.items();
        let (index, length) = (self.index(&items), items.len());
        let entry = items.get(index).and_then(Item::entry);
        let is_remembered = entry.is_some_and(|entry| entry.is_remembered);
        let is_problem = entry.is_some_and(|entry| entry.place == Place::Problem);
        match (key.code, items.get(index).map(Item::name)) {
            (KeyCode::Esc | KeyCode::Tab, _) if self.variants.is_some() => self.filter_changed(),
            (KeyCode::Esc, _) => return Choice::Close,
            (KeyCode::Enter | KeyCode::Tab, _) if is_problem => {}
            (KeyCode::Char('x'), Some(name)) if is_remembered && key.modifiers == KeyModifiers::CONTROL => {
                return Choice::Forget(name);
            }
            (KeyCode::Char('q'), Some(name))
                if let Some(ModelEntry { copies, .. }) = entry.filter(|entry| !entry.copies.is_empty())
                    && key.modifiers == KeyModifiers::CONTROL =>
            {
                let first_that_fits = copies.iter().position(|copy| copy.verdict == Some(Verdict::Fits));
                let chosen = first_that_fits.unwrap_or(copies.len() - 1);
                (self.variants, self.chosen) = (Some((name, Some(copies.clone()))), Some(chosen));
                self.offers_copies = true;
            }
            (KeyCode::Enter, Some(copy))
                if let (Some(entry), Some((source, _)), true) = (entry, &self.variants, self.offers_copies) =>
            {
                return Choice::Quantize { source: source.clone(), format: entry.format.clone(), copy };
            }
            (KeyCode::Enter, Some(name)) => return Choice::Load(name),
            (KeyCode::Tab, Some(name)) => {
                (self.variants, self.chosen) = (Some((name.clone(), None)), None);
                return Choice::Quantizations(name);
            }
            _ if list_step(key).is_some() => self.chosen = Some(moved(index, key, length)),
            _ => return Choice::Type,
        }
        Choice::Stay
    }

    fn items(&self) -> Vec<Item<'_>> {
        if let Some((_, variants)) = &self.variants {
            return variants.iter().flatten().map(Item::Model).collect();
        }
        let typed = self.filter.text().trim();
        let wanted = typed.to_lowercase();
        let matches = |entry: &&ModelEntry| {
            let text = format!("{} {} {}", entry.name, entry.format, entry.origin).to_lowercase();
            wanted.split_whitespace().all(|word| text.contains(word) || entry.sees && SEEING_WORDS.contains(&word))
        };
        let mut found: Vec<&ModelEntry> = self.models.iter().flatten().filter(matches).collect();
        let offered = self.offered();
        found.sort_by_key(|entry| offered.is_none_or(|offered| offered.name != entry.name));
        // A whole Hub id means that repository, even if others start with it.
        let is_id = typed.split_once('/').is_some_and(|(_, name)| !name.is_empty());
        let as_typed =
            !typed.is_empty() && (found.is_empty() || is_id) && found.iter().all(|entry| entry.name != typed);
        as_typed.then_some(Item::Typed(typed)).into_iter().chain(found.into_iter().map(Item::Model)).collect()
    }

    fn index(&self, items: &[Item]) -> usize {
        let typed = self.filter.text().trim();
        let as_typed = || items.iter().position(|item| item.name() == typed);
        self.chosen.or_else(as_typed).unwrap_or(0).min(items.len().saturating_sub(1))
    }

    fn recommended(&self) -> Option<&ModelEntry> {
        let candidates =
            self.models.iter().flatten().filter(|it| it.rank.is_some() && !self.refused.contains(&it.name));
        candidates.max_by_key(|it| it.rank)
    }

    /// The recommended model while it heads the list, as it does on a machine with no models until something is typed.
    fn offered(&self) -> Option<&ModelEntry> {
        self.recommended().filter(|_| !self.has_models() && self.is_whole_list())
    }

    fn is_whole_list(&self) -> bool {
        self.variants.is_none() && self.filter.text().trim().is_empty()
    }

    fn has_models(&self) -> bool {
        self.models.iter().flatten().any(|entry| entry.place == Place::Local && !entry.is_unusable())
    }

    /// Whether the welcome heads the list. A user with a remembered path has been here before.
    fn welcomes(&self) -> bool {
        let is_new = |models: &Vec<ModelEntry>| !models.iter().any(|entry| entry.is_remembered);
        self.is_first_screen && self.is_whole_list() && self.models.as_ref().is_some_and(is_new)
    }

    pub fn page(&self, theme: &Theme, width: usize, loaded: Option<&LoadedModel>, settings: &Settings) -> Page {
        let items = self.items();
        let chosen = self.index(&items);
        let welcomes = self.welcomes();
        let mut body = Sheet::new(width);
        if welcomes {
            body.rows = self.welcome(theme, width).rows;
        }
        let focus = self.list(&mut body, theme, &items, chosen, loaded);
        let mut details = Sheet::new(width);
        match (&self.problem, items.get(chosen)) {
            (Some(problem), _) => cards::diagnostic(&mut details, theme, problem, 0),
            (None, Some(Item::Model(entry))) => {
                describe(&mut details, theme, entry, self.recommended().is_some_and(|best| best.name == entry.name))
            }
            (None, Some(Item::Typed(_))) => {
                let text = "A folder, a .gguf file, or a Hub id: owner/name, or owner/name:Q4_K_M for one GGUF. \
                            A download shows its size and asks first.";
                details.text(Span::default(), text, theme.style(ColorRole::Muted));
            }
            (None, None) => {}
        }
        details.rows.resize_with(details.rows.len().max(DETAIL_ROWS), Default::default);

        let device =
            settings.device.filter(|device| *device != Device::Auto).or(loaded.map(|model| model.report.device));
        let context = settings.context.or(loaded.map(|model| model.report.context)).filter(|context| *context > 0);
        let whose = if device == Some(Device::Cuda) { " on the host" } else { "" };
        let aside = dotted([
            device.filter(|device| *device != Device::Auto).map(|device| device.to_string()).unwrap_or_default(),
            self.free_bytes.map(|free| format!("{} free{whose}", bytes(free))).unwrap_or_default(),
            context.map(|context| format!("context {}", count(context))).unwrap_or_default(),
        ]);
        let field = Some(field_row(theme, &self.filter, "Type to filter, or enter a Hub id or a path", width));
        let keys = match items.get(chosen).and_then(Item::entry) {
            _ if self.offers_copies => "↑↓ move · Enter quantize and load · Esc back",
            _ if self.variants.is_some() => "↑↓ move · Enter load · Esc back",
            Some(entry) if entry.is_remembered && !entry.copies.is_empty() => {
                "↑↓ move · Enter load · Ctrl+Q quantize · Ctrl+X forget this path · Esc close"
            }
            Some(entry) if !entry.copies.is_empty() => {
                "↑↓ move · Enter load · Ctrl+Q quantize · Tab other quantizations · Esc close"
            }
            Some(entry) if entry.is_remembered => "↑↓ move · Enter load · Ctrl+X forget this path · Esc close",
            Some(entry) if entry.place == Place::Problem => "↑↓ move · Esc close",
            Some(entry) if entry.place == Place::Download => {
                "↑↓ move · Enter download · Tab other quantizations · Esc close"
            }
            _ => "↑↓ move · Enter load · Tab other quantizations · Esc close",
        };
        let banner = self.banner().filter(|_| !welcomes);
        Page { title: "Models", aside, field, banner, body, focus, details, keys, problem: None }
    }

    fn welcome(&self, theme: &Theme, width: usize) -> Sheet {
        let mut sheet = Sheet::new(width.min(WELCOME_WIDTH));
        let greeting = [
            Span::new("Welcome to sconce", theme.style(ColorRole::Accent).bold()),
            Span::new(", a chat with language models that run on your own machine.", Style::new()),
        ];
        sheet.styled(Span::gap(2), &greeting);
        let advice = if self.has_models() {
            "Choose one of the models that are here already, or download another. /model brings you back to this list."
        } else if self.offered().is_none() {
            "No models on this machine yet. Choose one to download, or type the path of one."
        } else {
            "No models on this machine yet. The recommendation goes by speed, memory and download size. sconce asks \
             before it downloads anything."
        };
        sheet.text(Span::gap(2), advice, Style::new());
        sheet
    }

    fn banner(&self) -> Option<String> {
        match &self.variants {
            Some((of, _)) if self.offers_copies => Some(format!("Write a quantized copy of {of}?")),
            Some((of, None)) => Some(format!("Asking the Hub about {of}…")),
            Some((of, Some(found))) if found.is_empty() => Some(format!("{of} has no GGUF files")),
            Some((of, Some(_))) => Some(format!("Quantizations of {of}")),
            None if self.models.is_none() => Some("Looking for models…".to_owned()),
            None => (!self.has_models()).then(|| "No models on this machine yet".to_owned()),
        }
    }

    /// Adds the list to `sheet`, and returns the index of the chosen row.
    fn list(
        &self,
        sheet: &mut Sheet,
        theme: &Theme,
        items: &[Item],
        chosen: usize,
        loaded: Option<&LoadedModel>,
    ) -> usize {
        let width = sheet.width;
        let label = |entry: &ModelEntry| match loaded {
            Some(model) if model.info.name == entry.name => format!("{} (loaded)", entry.name),
            _ => entry.name.clone(),
        };
        let all =
            self.models.iter().flatten().chain(self.variants.iter().flat_map(|(_, found)| found.iter().flatten()));
        let marked = |entry: &ModelEntry| label(entry) + if entry.sees { SEES } else { "" };
        let longest = all.map(|entry| Span::new(marked(entry), Style::new()).width()).max().unwrap_or(0);
        let starts_with_offer = self.offered().is_some();
        let mut section = None;
        let mut focus = 0;
        for (index, item) in items.iter().enumerate() {
            let title = match item.entry().map(|entry| entry.place) {
                _ if index == 0 && starts_with_offer => "Recommended",
                None => "As typed",
                Some(Place::Local) => "On this machine",
                Some(Place::Problem) => "Could not be listed",
                Some(Place::Server) => "On a server",
                Some(Place::Download) => "To download",
            };
            if self.variants.is_none() && section.replace(title) != Some(title) {
                if !sheet.rows.is_empty() || !self.has_models() {
                    sheet.blank();
                }
                sheet.label(&[Span::gap(2), Span::new(title, theme.style(ColorRole::Muted).bold())], &[]);
            }
            let spans = match item {
                Item::Typed(text) => vec![Span::new(*text, Style::new())],
                Item::Model(entry) => columns(theme, entry, &label(entry), longest, width),
            };
            if index == chosen {
                focus = sheet.rows.len();
            }
            sheet.push(list_row(theme, spans, index == chosen, width));
        }
        focus
    }
}
