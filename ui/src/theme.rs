//! Themes, which give each role a colour. Each theme is one TOML file.

use ratatui::style::{Color, Style};
use sconce_protocol::Diagnostic;
use sconce_session::{did_you_mean, toml_file};

/// What a colour is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ColorRole {
    Text,
    Background,
    Surface,
    Muted,
    Border,
    Accent,
    Success,
    Warning,
    Error,
    Heading,
    Code,
    Link,
    Keyword,
    String,
    Number,
    Comment,
    Function,
    Type,
}

/// The TOML key of each role, in the order of the roles.
const KEYS: [&str; 18] = [
    "text",
    "background",
    "surface",
    "muted",
    "border",
    "accent",
    "success",
    "warning",
    "error",
    "heading",
    "code",
    "link",
    "keyword",
    "string",
    "number",
    "comment",
    "function",
    "type",
];

/// The name of the choice that takes `dark` or `light`, as the terminal is.
pub(crate) const AUTO: &str = "auto";

/// The colours that the terminal may be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ColorDepth {
    None,
    Indexed,
    #[default]
    Rgb,
}

impl ColorDepth {
    /// The closest colour that the terminal may be sent.
    pub fn color(self, [red, green, blue]: [u8; 3]) -> Color {
        match self {
            Self::None => Color::Reset,
            Self::Indexed => Color::Indexed(nearest_index([red, green, blue])),
            Self::Rgb => Color::Rgb(red, green, blue),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Theme {
    pub name: String,
    colors: [Color; KEYS.len()],
    colorless: bool,
}

impl Theme {
    pub(crate) fn style(&self, role: ColorRole) -> Style {
        match (self.colors[role as usize], role) {
            (_, ColorRole::Muted | ColorRole::Border) if self.colorless => Style::new().dim(),
            (Color::Reset, _) => Style::new(),
            (color, ColorRole::Background | ColorRole::Surface) => Style::new().bg(color),
            (color, _) => Style::new().fg(color),
        }
    }

    /// The style under everything.
    pub(crate) fn base(&self) -> Style {
        self.style(ColorRole::Text).patch(self.style(ColorRole::Background))
    }

    /// The style of the chosen row of a list.
    pub(crate) fn chosen(&self) -> Style {
        self.style(ColorRole::Surface).bold()
    }
}

/// All the themes that can be chosen.
#[derive(Clone, Debug, Default)]
pub struct Themes {
    themes: Vec<Theme>,
}

impl Themes {
    /// Adds the theme in `text`, in place of one of the same name. A line with a mistake is reported and left out.
    pub fn add(&mut self, name: &str, file: &str, text: &str) -> Vec<Diagnostic> {
        let mut theme = self.find(name).or_else(|| self.find("dark")).cloned().unwrap_or_default();
        let mistakes = toml_file::read(file, text, |table| {
            let base = |base: String| self.find(&base).ok_or_else(|| self.unknown(&base));
            if let Some(base) = table.checked("inherits", base) {
                theme.colors = base.colors;
            }
            for (key, color) in KEYS.into_iter().zip(&mut theme.colors) {
                *color = table.checked(key, parse_color).unwrap_or(*color);
            }
        });
        theme.name = name.to_owned();
        match self.themes.iter_mut().find(|known| known.name == name) {
            Some(known) => *known = theme,
            None => self.themes.push(theme),
        }
        mistakes
    }

    fn find(&self, name: &str) -> Option<&Theme> {
        self.themes.iter().find(|theme| theme.name == name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(AUTO).chain(self.themes.iter().map(|theme| theme.name.as_str()))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.names().any(|known| known == name)
    }

    /// The message for a name that is not a theme.
    pub(crate) fn unknown(&self, typed: &str) -> String {
        match did_you_mean(typed, self.names(), "").as_str() {
            "" => format!("“{typed}” is not a theme. They are {}.", self.names().collect::<Vec<_>>().join(", ")),
            suggestion => format!("“{typed}” is not a theme.{suggestion}"),
        }
    }

    /// The theme that a choice stands for.
    pub(crate) fn resolve<'a>(&self, choice: &'a str, light_terminal: bool) -> &'a str {
        match choice {
            AUTO if light_terminal => "light",
            AUTO => "dark",
            name => name,
        }
    }

    pub(crate) fn at_depth(&self, name: &str, depth: ColorDepth) -> Theme {
        let colors = self.find(name).cloned().unwrap_or_default().colors.map(|color| match (depth, color) {
            (ColorDepth::None, _) => Color::Reset,
            (_, Color::Rgb(red, green, blue)) => depth.color([red, green, blue]),
            _ => color,
        });
        Theme { name: name.to_owned(), colors, colorless: depth == ColorDepth::None }
    }
}

fn parse_color(text: String) -> Result<Color, String> {
    match text.trim() {
        "default" => Ok(Color::Reset),
        color => {
            color.parse().map_err(|_| format!(r##""{color}" is not a colour like "#e8ab5c", "blue" or "default""##))
        }
    }
}

/// The index of the closest colour in xterm's colour cube and grey ramp.
fn nearest_index(color: [u8; 3]) -> u8 {
    const LEVELS: [u8; 6] = [0, 95, 135, 175, 215, 255];
    let distance = |index: &u8| {
        let candidate = match index.checked_sub(232) {
            Some(grey) => [8 + 10 * grey; 3],
            None => [36, 6, 1].map(|step| LEVELS[usize::from((index - 16) / step % 6)]),
        };
        color.iter().zip(candidate).map(|(a, b)| u32::from(a.abs_diff(b)).pow(2)).sum::<u32>()
    };
    (16..=255).min_by_key(distance).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_named_and_the_rest_is_used() {
        let mut themes = Themes::default();
        themes.add("light", "light.toml", "error = \"red\"\nmuted = \"gray\"");
        let text = "\u{feff}inherits = \"light\"\r\nacent = \"blue\"\r\nerror = \"#12\"\r\nlink = \"#0000ff\"\r\n";
        let mistakes = themes.add("mine", "mine.toml", text);
        let told: Vec<_> = mistakes.iter().map(|one| (one.subject.as_str(), one.hint.as_str())).collect();
        assert_eq!(told[0], ("mine.toml:2", "Did you mean accent?"));
        assert_eq!((told.len(), told[1].0), (2, "mine.toml:3"));
        let color = |role, depth| themes.at_depth("mine", depth).style(role).fg;
        assert_eq!(color(ColorRole::Error, ColorDepth::Rgb), Some(Color::Red));
        // Index 21 is xterm's pure blue.
        assert_eq!(color(ColorRole::Link, ColorDepth::Indexed), Some(Color::Indexed(21)));
        assert_eq!(color(ColorRole::Link, ColorDepth::None), None);
    }
}
