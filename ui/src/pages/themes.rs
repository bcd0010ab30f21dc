//! The page of `/theme`, which lists the themes above a sample in the chosen one.

use ratatui::style::Style;

use super::{Page, list_row};
use crate::Themes;
use crate::markdown::Markdown;
use crate::text::{Highlighter, MARGIN, Sheet, Span};
use crate::theme::{AUTO, ColorRole, Theme};

const SAMPLE: &str = r#"### A heading
Text with **bold**, `code` and a <https://link.example>.
```python
def greet(name: str, times=2):  # a comment
    print(f"Hello, {name}!" * times)
```"#;

pub(crate) fn themes(
    theme: &Theme,
    highlighter: &mut Highlighter,
    width: usize,
    themes: &Themes,
    chosen: usize,
) -> Page {
    let mut body = Sheet::new(width);
    for (index, name) in themes.names().enumerate() {
        let about = Span::new(
            if name == AUTO { "  dark or light, as the terminal is" } else { "" },
            theme.style(ColorRole::Muted),
        );
        body.push(list_row(theme, vec![Span::new(name, Style::new()), about], index == chosen, width));
    }
    let mut details = Sheet::new(width);
    let sample = Markdown { theme, highlighter, width, offset: 0, copy_labels: false }.render(SAMPLE);
    let states = [("● loaded", ColorRole::Success), ("! warning", ColorRole::Warning), ("× error", ColorRole::Error)];
    details.dotted(
        MARGIN,
        states.into_iter().map(|(text, role)| Span::new(text, theme.style(role))),
        theme.style(ColorRole::Muted),
    );
    // The code block's last row is only its edge, for which a small screen has no room.
    details.rows.extend_from_slice(&sample[..sample.len() - 1]);
    Page {
        title: "Themes",
        body,
        focus: chosen,
        details,
        keys: "↑↓ preview · Enter choose · Esc close",
        ..Page::default()
    }
}
