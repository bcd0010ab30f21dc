//! What the chat needs to know before its first frame.

use std::env;

use sconce_protocol::{Device, Diagnostic};
use sconce_session::{Persona, SavedConversation, Settings};
use sconce_ui::{ColorDepth, Opening, Startup, Themes};

use super::Options;
use super::thumbnails::Choice;
use crate::config::{self, Config};
use crate::history::{self, HistoryAtStart, Unsent};
use crate::models::Catalogue;
use crate::{files, paths, personas};

macro_rules! built_in {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../themes/", $name, ".toml")))),*] };
}
const THEMES: [(&str, &str); 8] = built_in!("dark", "light", "ember", "fjord", "moss", "paper", "contrast", "terminal");

pub fn gather(
    options: &Options,
    config: &Config,
    catalogue: &Catalogue,
    past: HistoryAtStart,
    unsent: Unsent,
    thumbnails: Choice,
) -> Startup {
    let (themes, mut diagnostics) = themes();
    diagnostics.extend(past.diagnostics);
    let load = &options.load;
    let device = Some(load.device).filter(|device| *device != Device::Auto);
    let opening = opening(options, catalogue, past.conversation, past.last_model);
    let persona = persona(options.persona.as_ref().or(config.persona.as_ref()), &mut diagnostics);
    let persona = persona.map_err(|problem| diagnostics.push(problem));
    Startup {
        opening,
        settings: Settings {
            draft: options.draft.clone(),
            lora: options.lora.clone(),
            device,
            threads: load.threads,
            context: load.context,
            ..Settings::default()
        },
        themes,
        theme: config.theme.clone(),
        color_depth: color_depth(),
        light_terminal: env::var("COLORFGBG").is_ok_and(|colors| matches!(colors.rsplit(';').next(), Some("7" | "15"))),
        mouse: config.mouse,
        thumbnails: thumbnails != Choice::Off,
        read_ahead: config.read_ahead,
        auto_compact: config.auto_compact,
        keymap: config.keys.clone(),
        replaces_persona: options.persona.is_some() && persona.is_ok(),
        persona: persona.unwrap_or_default(),
        prompts: past.prompts,
        draft: unsent.draft,
        attachments: unsent.attachments,
        tools_file: Some(paths::mcp_file().display().to_string()),
        diagnostics,
        first_id: history::random_id(),
    }
}

fn persona(name: Option<&String>, mistakes: &mut Vec<Diagnostic>) -> Result<Option<Persona>, Diagnostic> {
    let Some(name) = name.filter(|name| *name != personas::OFF) else { return Ok(None) };
    let (persona, found) = personas::load(name)?;
    mistakes.extend(found);
    Ok(Some(persona))
}

fn opening(
    options: &Options,
    catalogue: &Catalogue,
    conversation: Option<SavedConversation>,
    last_model: Option<String>,
) -> Opening {
    if let Some(saved) = conversation {
        return Opening::Conversation { saved: Box::new(saved), model: options.model.clone() };
    }
    let is_at_hand = |name: &String| catalogue.resolve(name).is_ok_and(|model| model.missing().is_none());
    options.model.clone().or_else(|| last_model.filter(is_at_hand)).map_or(Opening::Picker, Opening::Model)
}

fn themes() -> (Themes, Vec<Diagnostic>) {
    let (mut themes, mut mistakes) = (Themes::default(), Vec::new());
    for (name, text) in THEMES {
        mistakes.extend(themes.add(name, name, text));
    }
    for path in files::children(&paths::themes_dir()) {
        let Some(name) = files::file_name(&path).strip_suffix(".toml") else { continue };
        mistakes.extend(config::read_with(&path, |text| themes.add(name, &path.display().to_string(), text)));
    }
    (themes, mistakes)
}

fn color_depth() -> ColorDepth {
    if env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        ColorDepth::None
    } else if env::var("COLORTERM").is_ok_and(|depth| depth == "truecolor" || depth == "24bit") || cfg!(windows) {
        ColorDepth::Rgb
    } else {
        ColorDepth::Indexed
    }
}
