//! Draws the pictures for which the chat screen has left room.
//!
//! Only those in view are rendered, one at a time and on another thread, so a conversation opens as quickly with
//! pictures as without.

mod blocks;
mod kitty;
mod protocol;
mod render;
mod sixel;

use std::collections::HashSet;
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ratatui::buffer::{Buffer, CellDiffOption};
use ratatui::layout::{Rect, Size};
use ratatui::style::{Color, Style};
use sconce_ui::{ColorDepth, Placement, Thumbnail};
use tokio::task::{JoinHandle, spawn_blocking};

pub use self::protocol::Choice;
use self::protocol::Protocol;
use self::render::{Look, Rendering, render};

/// How many renderings that are out of view are kept.
const KEPT: usize = 32;
/// The size of a cell in pixels, if the terminal does not tell. It is that of the VT340 and of Windows Terminal's sixels.
const USUAL_CELL: Size = Size::new(10, 20);
/// A larger cell is taken for a false report, which would cost much memory.
const LARGEST_CELL: u16 = 200;

#[derive(Default)]
pub struct Thumbnails {
    choice: Choice,
    /// The protocol that the terminal's name stands for.
    detected: Protocol,
    depth: ColorDepth,
    is_light: bool,
    /// The renderings, with those that were in view last at the end.
    cache: Vec<Entry>,
    rendering: Option<JoinHandle<Entry>>,
    last_id: u32,
    /// The graphics that are on the screen, which is of this size.
    shown: (Vec<Graphic>, Rect),
    /// The ids of the pictures that kitty holds.
    transmitted: HashSet<u32>,
}

struct Entry {
    id: u32,
    thumbnail: Thumbnail,
    look: Look,
    rendering: Rendering,
}

/// A picture that the terminal draws over blank cells.
#[derive(Clone, Copy, PartialEq)]
struct Graphic {
    id: u32,
    area: Rect,
    first_row: u16,
    /// The colour of the cells, which have to be written again if it changes.
    background: Color,
}

impl Thumbnails {
    pub fn new(choice: Choice, depth: ColorDepth, is_light: bool) -> Self {
        Self { choice, depth, is_light, ..Self::default() }
    }

    pub fn set_terminal(&mut self, name: &str) {
        self.detected = Protocol::of_terminal(name);
    }

    pub fn set_background(&mut self, is_light: bool) {
        self.is_light = is_light;
    }

    /// Waits until one more picture can be drawn. It is cancel-safe.
    pub async fn rendered(&mut self) {
        let Some(task) = &mut self.rendering else { return std::future::pending().await };
        let entry = task.await;
        self.rendering = None;
        self.cache.extend(entry);
    }

    /// Returns the sequence that removes all graphics that clearing the screen might leave, and forgets them.
    pub fn clear(&mut self) -> String {
        self.shown.0.clear();
        self.transmitted.drain().map(kitty::free).collect()
    }

    /// Paints half blocks into the frame, and returns the sequence that draws the other pictures once the frame is out.
    pub fn paint(&mut self, buffer: &mut Buffer, placements: &[Placement]) -> String {
        // A frame of a new size clears the screen.
        let mut output = if buffer.area == self.shown.1 { String::new() } else { self.clear() };
        let mut graphics = Vec::new();
        let look = (!placements.is_empty()).then(|| self.look());
        for placement @ &Placement { area, first_row, .. } in placements {
            let Some(entry) = look.and_then(|look| self.entry(&placement.thumbnail, look)) else { continue };
            match &entry.rendering {
                Rendering::Blocks(rows) => blocks::paint(buffer, area, &rows[usize::from(first_row)..]),
                Rendering::Failed if first_row == 0 => {
                    buffer.set_stringn(area.x, area.y, "× damaged", area.width.into(), Style::new().dim());
                }
                Rendering::Failed => {}
                _ => graphics.push(Graphic { id: entry.id, area, first_row, background: buffer[(area.x, area.y)].bg }),
            }
        }
        let before = std::mem::replace(&mut self.shown, (graphics.clone(), buffer.area)).0;
        // kitty hides all the places of a picture at once, so the others are drawn again too.
        let stale: HashSet<u32> = before.iter().filter(|old| !graphics.contains(old)).map(|old| old.id).collect();
        output.extend(stale.intersection(&self.transmitted).copied().map(kitty::hide));
        for graphic in graphics {
            let is_new = stale.contains(&graphic.id) || !before.contains(&graphic);
            // Text erases a sixel or an iTerm2 picture. So the cells are written just before the picture is, and are then
            // left alone. Without the mark they differ from the last frame's, so they are written when the picture goes.
            let option = if is_new { CellDiffOption::AlwaysUpdate } else { CellDiffOption::Skip };
            for position in graphic.area.positions() {
                buffer[position].set_diff_option(option);
            }
            if is_new {
                self.draw(graphic, &mut output);
            }
        }
        let dropped = self.cache.drain(..self.cache.len().saturating_sub(placements.len() + KEPT));
        output.extend(dropped.filter(|entry| self.transmitted.remove(&entry.id)).map(|entry| kitty::free(entry.id)));
        output
    }

    fn look(&self) -> Look {
        let cell = cell_size();
        let protocol = match self.choice {
            Choice::Always(protocol) => protocol,
            _ if self.depth == ColorDepth::None => Protocol::Blocks,
            // A sixel is measured in pixels, so a wrong guess at the cells would draw it over the text.
            _ if self.detected == Protocol::Sixel && cell.is_none() => Protocol::Blocks,
            _ => self.detected,
        };
        Look { protocol, cell: cell.unwrap_or(USUAL_CELL), depth: self.depth, is_light: self.is_light }
    }

    /// Returns the rendering if it is ready, and otherwise starts it unless another is under way.
    fn entry(&mut self, thumbnail: &Thumbnail, look: Look) -> Option<&Entry> {
        if let Some(index) = self.cache.iter().position(|entry| entry.thumbnail == *thumbnail && entry.look == look) {
            self.cache[index..].rotate_left(1);
            return self.cache.last();
        }
        if self.rendering.is_none() {
            self.last_id += 1;
            let (id, thumbnail) = (self.last_id, thumbnail.clone());
            self.rendering = Some(spawn_blocking(move || {
                let rendering = catch_unwind(AssertUnwindSafe(|| render(&thumbnail, look)));
                Entry { id, thumbnail, look, rendering: rendering.unwrap_or(Rendering::Failed) }
            }));
        }
        None
    }

    fn draw(&mut self, Graphic { id, area, first_row, .. }: Graphic, output: &mut String) {
        let Some(entry) = self.cache.iter().find(|entry| entry.id == id) else { return };
        let cell_height = u32::from(entry.look.cell.height);
        let pixels = u32::from(first_row) * cell_height..u32::from(first_row + area.height) * cell_height;
        // Each sequence is written at the start of a row, and then the cursor goes back to where it was.
        let mut write_at =
            |y: u16, sequence: &str| _ = write!(output, "\x1b7\x1b[{};{}H{sequence}\x1b8", y + 1, area.x + 1);
        match &entry.rendering {
            Rendering::Kitty(png) => {
                let picture = if self.transmitted.insert(id) { kitty::transmit(id, png) } else { String::new() };
                write_at(area.y, &(picture + &kitty::place(id, pixels, area.width, area.height)));
            }
            Rendering::Iterm2(rows) => {
                for (y, row) in (area.top()..area.bottom()).zip(&rows[usize::from(first_row)..]) {
                    write_at(y, row);
                }
            }
            Rendering::Sixel(sixel) => write_at(area.y, &sixel.draw(pixels)),
            Rendering::Blocks(_) | Rendering::Failed => {}
        }
    }
}

/// The size of a cell in pixels, if the terminal tells it.
fn cell_size() -> Option<Size> {
    let window = crossterm::terminal::window_size().ok()?;
    let cell = Size::new(window.width.checked_div(window.columns)?, window.height.checked_div(window.rows)?);
    [cell.width, cell.height].iter().all(|side| (1..=LARGEST_CELL).contains(side)).then_some(cell)
}
