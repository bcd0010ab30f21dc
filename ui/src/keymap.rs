//! The keys that the user can rebind in `config.toml`, and their names for the help and the hints.

use crokey::{KeyCombination, OneToThree};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use sconce_session::toml_file::Table;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Send,
    Newline,
    Leave,
    Older,
    Newer,
    SearchPrompts,
    Editor,
    PastePicture,
    Browse,
    Fold,
    Raw,
    Think,
    PageUp,
    PageDown,
    Top,
    Bottom,
    Redraw,
    Suspend,
    Help,
    /// Runs this command, and leaves the draft as it is.
    Run(&'static str),
}

/// Each action, its name in `config.toml`, its default keys, and its line in the help.
const ACTIONS: [(Action, &str, &[&str], &str); 26] = [
    (Action::Send, "send", &["enter"], "Send, or queue while the model is busy"),
    (Action::Newline, "newline", &["shift+enter", "ctrl+j", "alt+enter"], "New line"),
    (Action::Leave, "leave", &["ctrl+d"], "Leave, if the draft is empty"),
    (Action::Older, "older", &["up", "ctrl+p"], "A line up, or an earlier prompt"),
    (Action::Newer, "newer", &["down", "ctrl+n"], "A line down, or a later prompt"),
    (Action::SearchPrompts, "search_prompts", &["ctrl+r"], "Search earlier prompts"),
    (Action::Editor, "editor", &["ctrl+g"], "Edit the draft in $VISUAL or $EDITOR"),
    (Action::PastePicture, "paste_picture", &["ctrl+v", "alt+v"], "Attach the picture on the clipboard"),
    (Action::Browse, "browse", &["tab"], "With no draft: browse, copy, edit and pin turns"),
    (Action::Fold, "fold", &["ctrl+o"], "Unfold or fold reasoning, calls, notes and figures"),
    (Action::Raw, "raw", &["ctrl+s"], "Show replies as raw text, or as Markdown"),
    (Action::Think, "think", &["ctrl+t"], "Answer now. When idle: thinking on or off"),
    (Action::PageUp, "page_up", &["pageup"], "Scroll up, as the wheel does"),
    (Action::PageDown, "page_down", &["pagedown"], "Scroll down"),
    (Action::Top, "top", &["ctrl+home"], "Go to the top"),
    (Action::Bottom, "bottom", &["ctrl+end"], "Go to the end"),
    (Action::Redraw, "redraw", &["ctrl+l"], "Redraw the screen"),
    (Action::Suspend, "suspend", &["ctrl+z"], "Suspend"),
    (Action::Help, "help", &["?"], "This help"),
    (Action::Run("/attachments"), "attachments", &["alt+a"], "Open or remove attachments, as /attachments"),
    (Action::Run("/code"), "code", &[], "As /code"),
    (Action::Run("/copy"), "copy", &[], "As /copy"),
    (Action::Run("/model"), "model", &[], "As /model"),
    (Action::Run("/new"), "new", &[], "As /new"),
    (Action::Run("/retry"), "retry", &[], "As /retry"),
    (Action::Run("/undo"), "undo", &[], "As /undo"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
struct Key(KeyCode, KeyModifiers);

const ENTER: Key = Key(KeyCode::Enter, KeyModifiers::NONE);

#[derive(Clone, Debug, PartialEq)]
pub struct Keymap {
    bindings: Vec<(Key, Action)>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a key in quotes, as \"ctrl+e\", or a list of them")]
enum Names {
    One(String),
    Several(Vec<String>),
}

impl Default for Keymap {
    fn default() -> Self {
        Self { bindings: ACTIONS.iter().flat_map(|(action, ..)| defaults(*action).map(|key| (key, *action))).collect() }
    }
}

fn defaults(action: Action) -> impl Iterator<Item = Key> {
    let names = ACTIONS.iter().filter(move |row| row.0 == action).flat_map(|row| row.2);
    names.map(|name| Key::parse(name).expect("the default keys parse"))
}

impl Keymap {
    /// Reads the table `[keys]`. A key that the user binds leaves the action that had it by default.
    pub fn read(table: &mut Table) -> Self {
        let (mut keymap, mut chosen) = (Self::default(), Vec::<(Key, &str)>::new());
        for (action, name, ..) in ACTIONS {
            let check = |names: Names| {
                let keys = keys_for(action, names)?;
                if let Some((key, other)) = chosen.iter().find(|(key, _)| keys.contains(key)) {
                    return Err(format!("{} is already the key of {other}", key.label()));
                }
                let mut sending = keymap.keys(Action::Send).filter(|key| key.is_always_reported());
                if action != Action::Send && sending.all(|key| keys.contains(&key)) {
                    return Err("no key would be left to send. Bind send as well".to_owned());
                }
                Ok(keys)
            };
            let Some(keys) = table.checked(name, check) else { continue };
            keymap.bindings.retain(|(key, bound)| *bound != action && !keys.contains(key));
            keymap.bindings.extend(keys.iter().map(|key| (*key, action)));
            chosen.extend(keys.into_iter().map(|key| (key, name)));
        }
        if keymap.bindings.iter().all(|(key, _)| *key != ENTER) {
            keymap.bindings.insert(0, (ENTER, Action::Newline));
        }
        keymap
    }

    pub(crate) fn action(&self, key: KeyEvent) -> Option<Action> {
        let key = Key::new(key.code, key.modifiers);
        self.bindings.iter().find(|(bound, _)| *bound == key).map(|(_, action)| *action)
    }

    fn keys(&self, action: Action) -> impl Iterator<Item = Key> {
        self.bindings.iter().filter(move |(_, bound)| *bound == action).map(|(key, _)| *key)
    }

    /// The name of the action's first key that this terminal can report. It is empty if the action has no key.
    pub(crate) fn label(&self, action: Action, reports_all: bool) -> String {
        let reported = self.keys(action).find(|key| reports_all || key.is_always_reported());
        reported.or_else(|| self.keys(action).next()).map(Key::label).unwrap_or_default()
    }

    /// A hint such as `Ctrl+T answer now`. It is empty if the action has no key.
    pub(crate) fn hint(&self, action: Action, words: &str) -> String {
        let label = self.label(action, false);
        if label.is_empty() { label } else { format!("{label} {words}") }
    }

    /// The keys and the description of each action that has a key.
    pub(crate) fn help(&self, reports_all: bool) -> Vec<(String, &'static str)> {
        let line = |(action, .., about): &(Action, &str, &[&str], &'static str)| {
            let is_shown =
                |key: &Key| reports_all || key.is_always_reported() || defaults(*action).all(|it| it != *key);
            let keys: Vec<String> = self.keys(*action).filter(is_shown).map(Key::label).collect();
            (!keys.is_empty()).then(|| (keys.join(", "), *about))
        };
        ACTIONS.iter().filter_map(line).collect()
    }
}

fn keys_for(action: Action, names: Names) -> Result<Vec<Key>, String> {
    use KeyCode::{Char, End, Esc, F, Home, Insert, PageDown, PageUp};
    let names = match names {
        Names::One(name) => vec![name],
        Names::Several(names) => names,
    };
    let keys: Vec<Key> = names.iter().map(|name| Key::parse(name)).collect::<Result<_, _>>()?;
    for key in &keys {
        let is_plain = key.1.is_empty() || matches!(key, Key(Char(_), KeyModifiers::SHIFT));
        let reason = match key {
            _ if defaults(action).any(|it| it == *key) || action == Action::Newline && *key == ENTER => continue,
            Key(Esc, _) | Key(Char('c'), KeyModifiers::CONTROL) => "always stops and leaves",
            Key(Char('i' | 'm' | '['), KeyModifiers::CONTROL) => "reaches sconce as Tab, Enter or Esc",
            Key(F(_) | PageUp | PageDown | Home | End | Insert, _) => continue,
            _ if is_plain => "is needed for typing and in lists. Add ctrl or alt",
            _ => continue,
        };
        return Err(format!("{} {reason}", key.label()));
    }
    if action == Action::Send && !keys.iter().any(|key| key.is_always_reported()) {
        return Err("it needs a key that every terminal reports, such as \"alt+enter\", among its keys".to_owned());
    }
    Ok(keys)
}

impl Key {
    fn new(code: KeyCode, modifiers: KeyModifiers) -> Self {
        match code {
            KeyCode::Char(c) if c.is_ascii_uppercase() => {
                Self(KeyCode::Char(c.to_ascii_lowercase()), modifiers | KeyModifiers::SHIFT)
            }
            // Terminals differ in whether a sign such as `?` comes with the Shift that typed it.
            KeyCode::Char(c) if !c.is_ascii_lowercase() => Self(code, modifiers - KeyModifiers::SHIFT),
            KeyCode::BackTab => Self(KeyCode::Tab, modifiers | KeyModifiers::SHIFT),
            _ => Self(code, modifiers),
        }
    }

    /// Reads a key as crokey spells it, or as the help does.
    fn parse(name: &str) -> Result<Self, String> {
        let spelled = name.to_lowercase().replace(' ', "").replace('+', "-");
        match crokey::parse(&spelled.replace("pgup", "pageup").replace("pgdn", "pagedown")) {
            Ok(KeyCombination { codes: OneToThree::One(code), modifiers }) => Ok(Self::new(code, modifiers)),
            _ => Err(format!("\"{name}\" is not a key. Write one like \"ctrl+e\", \"alt+enter\" or \"f2\"")),
        }
    }

    /// Whether a terminal without the kitty keyboard protocol tells this key from others.
    fn is_always_reported(self) -> bool {
        let Self(code, modifiers) = self;
        !modifiers.contains(KeyModifiers::SUPER)
            && match code {
                KeyCode::Enter => !modifiers.intersects(KeyModifiers::SHIFT | KeyModifiers::CONTROL),
                KeyCode::Char(_) => !modifiers.contains(KeyModifiers::SHIFT | KeyModifiers::CONTROL),
                _ => true,
            }
    }

    fn label(self) -> String {
        let modifiers = [
            (KeyModifiers::SUPER, "Cmd+"),
            (KeyModifiers::CONTROL, "Ctrl+"),
            (KeyModifiers::ALT, "Alt+"),
            (KeyModifiers::SHIFT, "Shift+"),
        ];
        let held: String = modifiers.into_iter().filter(|(it, _)| self.1.contains(*it)).map(|(_, name)| name).collect();
        held + &match self.0 {
            KeyCode::Char(c) if c != ' ' => c.to_ascii_uppercase().to_string(),
            KeyCode::Enter => "Enter".to_owned(),
            KeyCode::PageUp => "PgUp".to_owned(),
            KeyCode::PageDown => "PgDn".to_owned(),
            code => code.to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use sconce_session::toml_file;

    use super::*;

    fn read(text: &str) -> (Keymap, Vec<String>) {
        let mut keymap = Keymap::default();
        let mistakes = toml_file::read("config.toml", text, |table| keymap = Keymap::read(table));
        (keymap, mistakes.into_iter().map(|it| format!("{} {}", it.message, it.hint)).collect())
    }

    #[test]
    fn a_key_moves_to_the_action_that_the_user_gives_it() {
        let (keymap, mistakes) = read("send = 'Alt+Enter'\neditor = ['ctrl-o', 'F2']\nsuspend = []");
        assert_eq!(mistakes, [""; 0]);
        let action = |code, modifiers| keymap.action(KeyEvent::new(code, modifiers));
        assert_eq!(action(KeyCode::Enter, KeyModifiers::ALT), Some(Action::Send));
        assert_eq!(action(KeyCode::Enter, KeyModifiers::NONE), Some(Action::Newline));
        assert_eq!(action(KeyCode::Char('o'), KeyModifiers::CONTROL), Some(Action::Editor));
        assert_eq!(action(KeyCode::Char('g'), KeyModifiers::CONTROL), None);
        assert_eq!(action(KeyCode::Char('z'), KeyModifiers::CONTROL), None);
        assert_eq!(keymap.hint(Action::Fold, "unfold"), "");
    }

    #[test]
    fn every_key_of_the_help_can_be_written_as_it_is_shown() {
        for (key, _) in Keymap::default().bindings {
            assert_eq!(Key::parse(&key.label()), Ok(key));
        }
    }

    #[test]
    fn no_binding_can_lock_the_user_in() {
        for (line, cause) in [
            ("send = []", "every terminal"),
            ("send = 'ctrl+enter'", "every terminal"),
            ("newline = 'enter'", "no key would be left"),
            ("fold = 'ctrl+c'", "always stops"),
            ("fold = 'ctrl+m'", "as Tab, Enter or Esc"),
            ("fold = 'o'", "needed for typing"),
            ("redraw = 'down'", "needed for typing"),
            ("fold = 'ctrl+oo'", "not a key"),
            ("fold = 3", "a key in quotes"),
            ("flod = 'f3'", "Did you mean fold?"),
        ] {
            let (keymap, mistakes) = read(line);
            assert!(keymap == Keymap::default() && mistakes[0].contains(cause), "{line}: {mistakes:?}");
        }
        assert!(read("fold = 'f3'\nraw = 'f3'").1[0].contains("already the key of fold"));
    }
}
