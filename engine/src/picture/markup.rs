//! The tokens that stand around a picture's views in a prompt.

use super::sizing::{Layout, Size};
use crate::family::vision::VisionFamily;

/// A family's spellings.
#[derive(Clone, Copy, Debug)]
pub struct Markup {
    /// The token that the chat template writes for a picture, and that [`Self::around_views`] replaces.
    pub marker: &'static str,
    /// The token in each slot that a view's embeddings take.
    pub placeholder: &'static str,
    /// What the family's own chat template writes before and after the marker.
    pub in_template: [&'static str; 2],
    family: VisionFamily,
    /// Whether MiniCPM-V's pictures are numbered.
    is_numbered: bool,
}

impl Markup {
    pub fn new(family: VisionFamily, is_numbered: bool) -> Self {
        let (marker, in_template) = match family {
            VisionFamily::SmolVlm => ("<image>", ["", ""]),
            VisionFamily::Gemma3 => ("<start_of_image>", ["", ""]),
            VisionFamily::Gemma4 | VisionFamily::Gemma4Unified => ("<|image|>", ["", ""]),
            VisionFamily::Qwen | VisionFamily::YoutuVl => ("<|image_pad|>", ["<|vision_start|>", "<|vision_end|>"]),
            VisionFamily::KimiVl => ("<|media_pad|>", ["<|media_start|>image<|media_content|>", "<|media_end|>"]),
            VisionFamily::MiniCpm => ("<|image_pad|>", ["", ""]),
        };
        let placeholder = if family == VisionFamily::Gemma3 { "<image_soft_token>" } else { marker };
        Self { marker, placeholder, in_template, family, is_numbered }
    }

    /// A token that tells the family's vocabulary from that of another family with the same marker and decoder.
    pub fn own_token(&self) -> Option<&'static str> {
        (self.family == VisionFamily::MiniCpm).then_some("<slice>")
    }

    /// The text before each view of the prompt's picture at `index`, and then the text after the last view.
    pub fn around_views(&self, layout: &Layout, index: usize) -> Vec<String> {
        let Size { width: columns, height: rows } = layout.tiles.unwrap_or(Size { width: 0, height: 0 });
        let tiles = (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)));
        let new_row = |row, column| if row > 0 && column == 0 { "\n" } else { "" };
        match self.family {
            VisionFamily::SmolVlm => {
                const FAKE: &str = "<fake_token_around_image>";
                let tile =
                    |(row, column)| format!("{}{FAKE}<row_{}_col_{}>", new_row(row, column), row + 1, column + 1);
                let overview = format!("{}{FAKE}<global-img>", if rows > 0 { "\n\n" } else { "" });
                tiles.map(tile).chain([overview, FAKE.into()]).collect()
            }
            VisionFamily::MiniCpm => {
                let id = if self.is_numbered { format!("<image_id>{index}</image_id>") } else { String::new() };
                let (mut texts, mut closing) = (vec![id + "<image>"], "</image>");
                for (row, column) in tiles {
                    texts.push(format!("{closing}{}<slice>", new_row(row, column)));
                    closing = "</slice>";
                }
                texts.push(closing.into());
                texts
            }
            VisionFamily::Gemma3 => vec!["\n\n<start_of_image>".into(), "<end_of_image>\n\n".into()],
            VisionFamily::Gemma4 | VisionFamily::Gemma4Unified => vec!["<|image>".into(), "<image|>".into()],
            VisionFamily::Qwen | VisionFamily::YoutuVl | VisionFamily::KimiVl => vec![String::new(); 2],
        }
    }
}

/// Whether `spelling` is a part of some family's markup. Not every vocabulary marks these tokens as special.
pub fn is_markup(spelling: &str) -> bool {
    const TOKENS: [&str; 13] = [
        "<image>",
        "</image>",
        "<image_id>",
        "</image_id>",
        "<slice>",
        "</slice>",
        "<fake_token_around_image>",
        "<global-img>",
        "<start_of_image>",
        "<image_soft_token>",
        "<end_of_image>",
        "<|image>",
        "<image|>",
    ];
    TOKENS.contains(&spelling) || spelling.starts_with("<row_") && spelling.contains("_col_")
}
