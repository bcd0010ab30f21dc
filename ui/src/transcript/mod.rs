//! The conversation on screen. Only the blocks in view are laid out, so a frame costs the same in any history.

mod block;
mod boundary;
mod calls;
mod cards;
mod find;
mod reply;
mod scroll;
mod selection;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use sconce_session::{Conversation, Header, Id, Turn};

pub(crate) use self::block::Content;
use self::block::{Block, LayoutContext, LayoutKey};
use self::boundary::Boundary;
pub(crate) use self::cards::{AttachedCard, SummaryCard};
pub(crate) use self::find::Matches;
use self::reply::Live;
use self::scroll::{Position, ScrolledView};
use self::selection::Selection;
use crate::text::{HighlightResult, Highlighter, Sheet};
use crate::theme::{ColorRole, Theme};
use crate::{Keymap, Placement};

/// A layout takes many times the memory of its text, so it is dropped when this many blocks have followed it.
const KEPT_LAYOUTS: usize = 100;

#[derive(Default)]
pub(crate) struct Transcript {
    conversation: Conversation,
    blocks: Vec<Block>,
    theme: Theme,
    pub highlighter: Highlighter,
    pub keymap: Keymap,
    pub shows_thumbnails: bool,
    /// The label of the loaded model, if it cannot see pictures.
    blind_model: Option<String>,
    /// The last turn that the model does not read, and why.
    boundary: Option<(Id, Boundary)>,
    /// The reply that is streaming.
    live: Option<Live>,
    /// Whether reasoning and notes show in full.
    unfolded: bool,
    /// Whether replies show as they were written, with their markup.
    is_raw: bool,
    /// The area in which the transcript was drawn last.
    area: Rect,
    /// The scroll position, which is unset while the view follows the end.
    held: Option<ScrolledView>,
    selection: Option<Selection>,
}

impl Transcript {
    pub fn conversation(&self) -> &Conversation {
        &self.conversation
    }

    pub fn header(&self) -> &Header {
        &self.conversation.header
    }

    pub fn header_mut(&mut self) -> &mut Header {
        &mut self.conversation.header
    }

    pub fn add_model(&mut self, name: &str) {
        self.conversation.add_model(name);
    }

    pub fn theme(&self) -> &Theme {
        &self.theme
    }

    /// What a page needs to render turns.
    pub fn parts(&mut self) -> (&Theme, &mut Highlighter, &Conversation) {
        (&self.theme, &mut self.highlighter, &self.conversation)
    }

    pub fn set_theme(&mut self, theme: Theme) {
        self.theme = theme;
        self.forget_layouts();
    }

    pub fn set_blind_model(&mut self, label: Option<String>) {
        if label != self.blind_model {
            self.blind_model = label;
            self.forget_layouts();
        }
    }

    pub fn highlighted(&mut self, done: HighlightResult) {
        self.highlighter.finish(done);
        self.forget_layouts();
    }

    fn forget_layouts(&mut self) {
        self.blocks.iter_mut().for_each(Block::forget_layout);
        if let Some(live) = &mut self.live {
            live.forget_layout();
        }
    }

    pub fn open(&mut self, conversation: Conversation) {
        self.blocks = conversation.path().iter().map(|turn| Block::new(Content::Turn(turn.id))).collect();
        self.conversation = conversation;
        self.mark_view();
        self.follow();
    }

    pub fn push(&mut self, content: Content) {
        if let Some(old) = self.blocks.iter_mut().nth_back(KEPT_LAYOUTS) {
            old.forget_layout();
        }
        self.blocks.push(Block::new(content));
    }

    /// Adds a block above the reply that is streaming, or else at the end.
    pub fn push_above_live(&mut self, content: Content) {
        let live = self.live.as_ref().and_then(|live| self.block_of(live.id));
        self.blocks.insert(live.unwrap_or(self.blocks.len()), Block::new(content));
    }

    /// Changes the last card of a summary.
    pub fn change_summary_card(&mut self, change: impl FnOnce(&mut SummaryCard)) {
        let last = self.blocks.iter_mut().rfind(|block| matches!(block.content, Content::Summary(_)));
        if let Some(Block { content: Content::Summary(card), layout, .. }) = last {
            change(card);
            *layout = None;
        }
    }

    /// Shows `turn` at the end, in place of all that followed its parent.
    pub fn add_turn(&mut self, turn: Turn) {
        self.highlighter.shrink();
        if turn.parent != self.conversation.header.head {
            self.show_up_to(turn.parent);
        }
        self.push(Content::Turn(turn.id));
        self.conversation.add(turn);
    }

    /// Takes back the last turns, and shows the versions that end in `head`.
    pub fn remove_turns(&mut self, turns: &[Id], head: Option<Id>) {
        for id in turns {
            self.conversation.remove(*id);
        }
        self.show_up_to(head);
    }

    /// Shows the versions that end in `head`, and nothing that follows it.
    pub fn show_up_to(&mut self, head: Option<Id>) {
        self.conversation.header.head = head;
        self.show_path();
    }

    /// Shows this version, and the newest of all that follows it.
    pub fn show_version(&mut self, id: Id) {
        self.conversation.select(id);
        self.show_path();
    }

    pub fn change_turn(&mut self, id: Id, change: impl FnOnce(&mut Turn)) {
        self.conversation.get_mut(id).map(change);
        if let Some(block) = self.blocks.iter_mut().rfind(|block| block.turn() == Some(id)) {
            block.forget_layout();
        }
    }

    pub fn set_live(&mut self, id: Option<Id>) {
        self.live = id.map(Live::new);
    }

    pub fn change_live(&mut self, change: impl FnOnce(&mut Live)) {
        if let Some(live) = &mut self.live {
            change(live);
            let id = live.id;
            self.change_turn(id, |_| {});
        }
    }

    /// Puts the conversation's current versions in the places of the turns on screen. Reports and notes stay.
    fn show_path(&mut self) {
        let mut path = self.conversation.path().into_iter().map(|turn| Block::new(Content::Turn(turn.id)));
        let kept =
            self.blocks.drain(..).filter_map(|block| if block.turn().is_some() { path.next() } else { Some(block) });
        self.blocks = kept.collect();
        self.blocks.extend(path);
        self.mark_view();
        self.follow();
    }

    /// Shows the next or previous version of the nearest turn at or above `block` that has several, and returns its
    /// block.
    pub fn switch_version(&mut self, block: usize, step: isize) -> Option<usize> {
        let several =
            |index: &usize| self.turn_at(*index).is_some_and(|turn| self.conversation.versions(turn).len() > 1);
        let block = (0..=block).rev().find(several)?;
        let turn = self.turn_at(block)?;
        let versions = self.conversation.versions(turn);
        let shown = versions.iter().position(|id| *id == turn.id)?;
        self.show_version(*versions.get(shown.checked_add_signed(step)?)?);
        Some(block)
    }

    /// The turn of the last exchange that has several versions, which the arrows switch from the composer.
    pub fn last_with_versions(&self) -> Option<Id> {
        let several = |turn: &&Turn| self.conversation.versions(turn).len() > 1;
        Some(self.conversation.backwards().take(2).find(several)?.id)
    }

    pub fn block_of(&self, turn: Id) -> Option<usize> {
        self.blocks.iter().rposition(|block| block.turn() == Some(turn))
    }

    pub fn last_block(&self) -> Option<usize> {
        self.blocks.len().checked_sub(1)
    }

    pub fn turn_at(&self, block: usize) -> Option<&Turn> {
        self.conversation.get(self.blocks.get(block)?.turn()?)
    }

    /// The text that copying the block gives. A reply's calls and results are a part of it while they are unfolded.
    pub fn text_of(&mut self, block: usize) -> String {
        let unfolded = self.blocks[block].unfolded.unwrap_or(self.unfolded);
        match self.turn_at(block) {
            Some(turn) if unfolded && !turn.rounds.is_empty() => turn.to_text().trim_end().to_owned(),
            Some(turn) if turn.message.content.is_empty() => turn.to_text().trim_end().to_owned(),
            Some(turn) => turn.message.content.clone(),
            None => self.sheet(block).source.trim_end().to_owned(),
        }
    }

    pub fn toggle_folds(&mut self) {
        self.unfolded = !self.unfolded;
        self.blocks.iter_mut().for_each(|block| block.unfolded = None);
        self.selection = None;
    }

    /// Switches between raw text and Markdown, and returns whether replies are now raw.
    pub fn toggle_raw(&mut self) -> bool {
        self.selection = None;
        self.is_raw = !self.is_raw;
        self.is_raw
    }

    pub fn toggle_fold(&mut self, block: usize) {
        let block = &mut self.blocks[block];
        block.unfolded = Some(!block.unfolded.unwrap_or(self.unfolded));
    }

    fn sheet(&mut self, index: usize) -> &Sheet {
        let is_note = |index: usize| matches!(self.blocks[index].content, Content::Note(_));
        let (block, turn) = (&self.blocks[index], self.turn_at(index));
        let id = block.turn();
        let layout_key = LayoutKey {
            width: usize::from(self.area.width),
            unfolded: block.unfolded.unwrap_or(self.unfolded),
            is_raw: self.is_raw,
            gap_above: index > 0 && !(is_note(index) && is_note(index - 1)),
            last_reply: id.is_some() && id == self.conversation.last_reply().map(|turn| turn.id),
            names_model: self.conversation.has_several_models(),
            versions: turn.map_or(0, |turn| self.conversation.versions(turn).len()),
            has_arrows: id.is_some() && id == self.last_with_versions(),
            boundary: self.boundary.filter(|(last, _)| Some(*last) == id).map(|(_, boundary)| boundary),
        };
        let context = LayoutContext {
            conversation: &self.conversation,
            theme: &self.theme,
            keymap: &self.keymap,
            shows_thumbnails: self.shows_thumbnails,
            blind_model: self.blind_model.as_deref(),
            highlighter: &mut self.highlighter,
            live: self.live.as_mut().filter(|live| Some(live.id) == id),
        };
        self.blocks[index].sheet(layout_key, context)
    }

    /// Draws the visible rows, and returns where their pictures go. The `browsed` block is marked in a margin of its own.
    pub fn draw(
        &mut self,
        buffer: &mut Buffer,
        whole: Rect,
        browsed: Option<usize>,
        matches: Option<&Matches>,
    ) -> Vec<Placement> {
        let mut placements = Vec::new();
        let margin = if browsed.is_some() { 2 } else { 0 };
        let area = Rect { x: whole.x + margin, width: whole.width - margin, ..whole };
        self.resize(area);
        let accent = self.theme.style(ColorRole::Accent);
        for (line, (position, y)) in self.visible().into_iter().zip(area.y..).enumerate() {
            let row = self.sheet(position.block).rows[position.row].clone();
            row.paint(buffer, area, line, &mut placements);
            let is_gap = position.row == 0 && row.spans.is_empty() && row.strips.is_empty();
            if browsed == Some(position.block) && !is_gap {
                buffer.set_string(whole.x, y, "▌", accent);
            }
            if self.selection.is_none() && matches.is_none() {
                continue;
            }
            for cell in row.cells().filter(|cell| cell.columns.end <= usize::from(area.width)) {
                let Some(source) = cell.source else { continue };
                let found = matches.and_then(|matches| matches.covering(position.block, source.start));
                let style = match found {
                    _ if self.is_selected(position, &cell.columns) => Style::new().reversed(),
                    Some(true) => accent.reversed().bold(),
                    Some(false) => accent.underlined().bold(),
                    None => continue,
                };
                let cells = Rect::new(area.x + cell.columns.start as u16, y, cell.columns.len() as u16, 1);
                buffer.set_style(cells, style);
            }
        }
        placements
    }

    #[cfg(test)]
    pub fn blocks_laid_out(&self) -> usize {
        self.blocks.iter().filter(|block| block.layout.is_some()).count()
    }

    fn visible(&mut self) -> Vec<Position> {
        let Position { block, mut row } = self.top();
        let height = usize::from(self.area.height);
        let mut positions = Vec::new();
        for block in block..self.blocks.len() {
            let rows = std::mem::take(&mut row)..self.sheet(block).rows.len();
            positions.extend(rows.take(height - positions.len()).map(|row| Position { block, row }));
            if positions.len() == height {
                break;
            }
        }
        positions
    }
}
