//! Chooses how pictures are drawn on this terminal.

use sconce_protocol::{Code, Diagnostic};

use crate::paths::from_env;

const VARIABLE: &str = "SCONCE_THUMBNAILS";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    /// Half blocks, which are text, and so work in any terminal.
    #[default]
    Blocks,
    Kitty,
    Iterm2,
    Sixel,
}

/// The user's choice of thumbnails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    Auto,
    Off,
    Always(Protocol),
}

impl Choice {
    /// The choice is a variable and no key of `config.toml`, because it belongs to one terminal.
    pub fn from_env() -> Result<Self, Diagnostic> {
        let value = from_env(VARIABLE).map(|value| value.display().to_string()).unwrap_or_default();
        Ok(match value.to_lowercase().as_str() {
            "" | "auto" => Self::Auto,
            "off" => Self::Off,
            "blocks" => Self::Always(Protocol::Blocks),
            "kitty" => Self::Always(Protocol::Kitty),
            "iterm2" => Self::Always(Protocol::Iterm2),
            "sixel" => Self::Always(Protocol::Sixel),
            _ => {
                let message = format!("“{value}” is no way to draw thumbnails, so it is ignored.");
                let hint = "Set it to auto, kitty, iterm2, sixel, blocks or off.";
                return Err(Diagnostic::new(Code::SettingsInvalid, VARIABLE, message, hint));
            }
        })
    }
}

impl Protocol {
    /// The protocol of the terminal that gives this name. Unlike an environment variable, the name is right over ssh,
    /// and inside a multiplexer such as tmux, which answers with its own.
    pub fn of_terminal(name: &str) -> Self {
        match name.split([' ', '(']).next().unwrap_or_default().to_lowercase().as_str() {
            "kitty" | "ghostty" | "konsole" => Self::Kitty,
            "iterm2" | "wezterm" | "mintty" => Self::Iterm2,
            "foot" | "mlterm" | "contour" => Self::Sixel,
            _ => Self::Blocks,
        }
    }
}
