//! Turns the parser's events into styled rows.

use std::ops::Range;
use std::rc::Rc;

use pulldown_cmark::{CodeBlockKind, Event, HeadingLevel, LinkType, Tag, TagEnd};
use ratatui::style::Style;

use super::code::Panel;
use super::formulas::{self, Found};
use super::heuristics::{is_emphasis, is_link};
use super::mask::{Atom, AtomKind, is_arithmetic, masked};
use super::table::Table;
use super::writer::RowWriter;
use super::{Markdown, SettledLayout, code_as_written, events, footnotes};
use crate::text::{Row, Source, Span, unwrapped_width, wrap};
use crate::theme::ColorRole;

/// The most bytes of a list item that are checked for arithmetic. This bounds the cost of a line of nested lists.
const LONGEST_SUM: usize = 100;
const DISPLAY_INDENT: usize = 2;

/// Returns the rows of `text` and the number of its code blocks. `before` holds those of its settled start.
pub fn render(options: &mut Markdown, text: &str, before: &SettledLayout, is_growing: bool) -> (Vec<Rc<Row>>, usize) {
    let masked = &masked(text, before.settled_bytes);
    let mut renderer = Renderer {
        text: &text[before.settled_bytes..],
        masked: &masked.text,
        atoms: &masked.atoms,
        shown_until: 0,
        run_end: 0,
        typeset_until: 0,
        is_growing,
        is_in_heading: false,
        offset: options.offset + before.settled_bytes,
        writer: RowWriter::new(options.width, before.rows.clone()),
        options,
        code_blocks: before.code_blocks,
        line: Vec::new(),
        styles: Vec::new(),
        lists: Vec::new(),
        are_meant: Vec::new(),
        code: None,
        table: None,
    };
    let events: Vec<_> = events(&masked.text).collect();
    let is_running = |event: &Event| matches!(event, Event::Text(_) | Event::SoftBreak | Event::HardBreak);
    for run in events.chunk_by(|a, b| is_running(&a.0) && is_running(&b.0)) {
        renderer.run_end = run[run.len() - 1].1.end;
        for (event, range) in run {
            renderer.event(event.clone(), range.clone());
        }
    }
    (renderer.writer.rows, renderer.code_blocks)
}

struct Code {
    /// The info string, which follows the opening fence.
    info: Span,
    lines: Vec<(String, Source)>,
}

struct Renderer<'a, 'b> {
    text: &'a str,
    masked: &'a str,
    /// The atoms that have not been reached yet.
    atoms: &'a [Atom],
    /// The end of the last inline text, or of what holds it.
    shown_until: usize,
    /// The end of the text and line breaks that follow each other with no markup between them. An atom must end by then.
    run_end: usize,
    /// The end of the last formula that was typeset. The later events of its lines show nothing.
    typeset_until: usize,
    /// Whether more text may follow.
    is_growing: bool,
    is_in_heading: bool,
    offset: usize,
    options: &'a mut Markdown<'b>,
    writer: RowWriter,
    code_blocks: usize,
    line: Vec<Span>,
    styles: Vec<Style>,
    /// For each open list, whether its markers are replaced by bullets.
    lists: Vec<bool>,
    /// For each open emphasis or link, whether its markup is hidden.
    are_meant: Vec<bool>,
    code: Option<Code>,
    table: Option<Table>,
}

impl<'a> Renderer<'a, '_> {
    fn event(&mut self, event: Event, range: Range<usize>) {
        match event {
            Event::Start(tag) => self.start(tag, range),
            Event::End(tag) => self.end(tag, range),
            Event::Text(parsed) if self.code.is_some() => self.code_text(&parsed, range),
            Event::Text(_) => {
                // The parser has taken the backslash of an escaped bar, which is markup only in a table.
                let escape = self.table.is_none() && self.masked[..range.start].ends_with('\\');
                self.prose((range.start - usize::from(escape)).max(self.shown_until.min(range.start))..range.end);
            }
            Event::Code(_) => self.code_span(range),
            Event::InlineHtml(tag) if self.table.is_some() && matches!(&*tag, "<br>" | "<br/>" | "<br />") => {
                self.line.push(self.symbol(" ", self.style(), range.clone()));
                self.shown_until = range.end;
            }
            Event::InlineHtml(_) => self.show(range, self.style()),
            Event::Html(line) => {
                self.show(self.trimmed_end(range), self.style());
                if line.ends_with('\n') {
                    self.end_line();
                }
            }
            Event::SoftBreak | Event::HardBreak if range.start < self.typeset_until => {}
            // Models break lines on purpose, in verse and addresses.
            Event::SoftBreak | Event::HardBreak => self.end_line(),
            Event::TaskListMarker(is_done) => self.task(is_done, range),
            Event::Rule => {
                self.end_block();
                self.rule("─", self.writer.text_width(), ColorRole::Border);
                self.end_block();
            }
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => {
                self.show(range, self.style())
            }
        }
    }

    fn start(&mut self, tag: Tag, range: Range<usize>) {
        match tag {
            Tag::Heading { level, .. } => {
                self.end_block();
                self.is_in_heading = true;
                let style = self.role(ColorRole::Heading);
                self.push_style(match level {
                    HeadingLevel::H1 | HeadingLevel::H2 | HeadingLevel::H3 => style.bold(),
                    HeadingLevel::H4 => style.bold().italic(),
                    HeadingLevel::H5 => style.italic().underlined(),
                    HeadingLevel::H6 => style.italic(),
                });
            }
            Tag::BlockQuote(_) => {
                self.end_block();
                self.writer.open_quote(Span::new("│ ", self.role(ColorRole::Border)));
                self.push_style(Style::new().italic());
            }
            Tag::CodeBlock(kind) => {
                self.end_block();
                let is_fenced = matches!(kind, CodeBlockKind::Fenced(_));
                let fence = if is_fenced { self.first_line(range.start) } else { "" };
                let info = fence.trim_start().trim_start_matches(['`', '~']).trim_start();
                let start = self.offset + range.start + fence.len() - info.len();
                let info = Span::verbatim(info.trim_end(), self.role(ColorRole::Muted), start);
                self.code = Some(Code { info, lines: Vec::new() });
            }
            Tag::List(first) => {
                self.end_line();
                // A plus, and any sign before a number, may be an operator.
                let rest = self.marker_on(range.start);
                let line = rest[..rest.floor_char_boundary(LONGEST_SUM)].lines().next().unwrap_or_default();
                self.lists.push(first.is_none() && !line.starts_with('+') && !is_arithmetic(line));
            }
            Tag::Item => self.start_item(range.start),
            Tag::FootnoteDefinition(_) => self.start_footnote(range.start),
            Tag::Table(alignments) => {
                self.end_block();
                self.table = Some(Table { alignments, records: Vec::new() });
            }
            Tag::TableHead | Tag::TableRow => {
                self.push_style(if tag == Tag::TableHead { Style::new().bold() } else { Style::new() });
                self.table.iter_mut().for_each(|table| table.records.push(Vec::new()));
            }
            Tag::Emphasis => self.start_emphasis(range, 1, Style::new().italic()),
            Tag::Strong => self.start_emphasis(range, 2, Style::new().bold()),
            Tag::Strikethrough => self.start_emphasis(range.clone(), self.tildes(&range), Style::new().crossed_out()),
            Tag::Link { link_type, dest_url, .. } => self.start_link(range, 1, link_type, &dest_url),
            Tag::Image { link_type, dest_url, .. } => self.start_link(range, 2, link_type, &dest_url),
            _ => {}
        }
    }

    fn first_line(&self, start: usize) -> &'a str {
        self.text[start..].lines().next().unwrap_or_default()
    }

    /// The text from an item's marker on. After a tab, the parser's range of an item starts a little before its marker.
    fn marker_on(&self, start: usize) -> &'a str {
        self.text[start..].trim_start_matches([' ', '\t', '\r', '\n', '>'])
    }

    fn start_item(&mut self, start: usize) {
        let written = self.marker_on(start);
        let digits = written.bytes().take_while(u8::is_ascii_digit).count();
        let marker = match self.lists[..] {
            [true] => "•",
            [.., true] => "◦",
            _ => written.get(..=digits).unwrap_or_default(),
        };
        let unplaced = self.writer.open_item(Span::new(format!("{marker} "), self.role(ColorRole::Accent)));
        self.line.extend(unplaced);
    }

    fn task(&mut self, is_done: bool, range: Range<usize>) {
        let (text, role) = if is_done { ("☑ ", ColorRole::Success) } else { ("☐ ", ColorRole::Accent) };
        self.shown_until = range.end;
        let unplaced = self.writer.replace_bullet(self.symbol(text, self.role(role), range));
        self.line.extend(unplaced);
    }

    fn start_footnote(&mut self, start: usize) {
        self.end_block();
        let mark = start..start + footnotes::mark_length(&self.text[start..]).expect("all other marks are masked");
        let text = footnotes::shown(&self.text[mark.clone()]) + " ";
        let unplaced = self.writer.open_item(self.symbol(text, self.role(ColorRole::Link), start..mark.end + 1));
        self.line.extend(unplaced);
    }

    /// Ends a heading. The first two levels have a rule under them, so that they stand out without colour.
    fn end_heading(&mut self, level: HeadingLevel) {
        self.is_in_heading = false;
        let width = unwrapped_width(&self.line).min(self.writer.text_width());
        self.end_line();
        match level {
            HeadingLevel::H1 if width > 0 => self.rule("━", width, ColorRole::Heading),
            HeadingLevel::H2 if width > 0 => self.rule("─", width, ColorRole::Border),
            _ => {}
        }
        self.end_block();
        self.styles.pop();
    }

    fn tildes(&self, range: &Range<usize>) -> usize {
        if self.masked[range.start..].starts_with("~~") { 2 } else { 1 }
    }

    fn start_emphasis(&mut self, range: Range<usize>, length: usize, style: Style) {
        self.open(range.start..range.start + length, is_emphasis(self.text, &range, length).then_some(style));
    }

    fn start_link(&mut self, range: Range<usize>, length: usize, kind: LinkType, address: &str) {
        let style = is_link(self.text, &range, kind, address).then(|| self.role(ColorRole::Link).underlined());
        self.open(range.start..range.start + length, style);
    }

    /// Begins emphasis or a link. If `style` is `None`, its markup is shown as written.
    fn open(&mut self, markup: Range<usize>, style: Option<Style>) {
        self.are_meant.push(style.is_some());
        self.push_style(style.unwrap_or_default());
        self.shown_until = markup.end;
        if style.is_none() {
            self.show(markup, self.style());
        }
    }

    /// Ends what [`Self::open`] began. Returns the markup that closes it, unless that has been shown.
    fn close(&mut self, range: Range<usize>) -> Option<Range<usize>> {
        self.styles.pop();
        let markup = self.shown_until.min(range.end)..range.end;
        self.shown_until = range.end;
        if self.are_meant.pop() == Some(true) {
            return Some(markup);
        }
        self.show(markup, self.style());
        None
    }

    /// Ends a link. The address and the title follow the text, unless they only repeat it.
    fn end_link(&mut self, range: Range<usize>) {
        let Some(markup) = self.close(range.clone()) else { return };
        let Some(bracket) = self.masked[markup.clone()].find("](").map(|at| markup.start + at) else { return };
        let (label, target) = (&self.text[range.start + 1..bracket], bracket + 1..range.end);
        if label != &self.text[target.start + 1..target.end - 1] {
            self.line.push(Span::gap(1));
            self.show(target, self.role(ColorRole::Muted));
        }
    }

    /// Ends a row of a table. The parser drops the cells that the head has no column for, so they join the last cell.
    fn end_record(&mut self, range: Range<usize>) {
        self.styles.pop();
        let rest = self.shown_until.clamp(range.start, range.end)..range.end;
        let extra = self.text[rest.clone()].trim_end_matches(|c: char| c == '|' || c.is_whitespace());
        if !extra.is_empty() {
            self.line.push(Span::gap(1));
            self.show(rest.start..rest.start + extra.len(), self.style());
        }
        let last = self.table.as_mut().and_then(|table| table.records.last_mut()?.last_mut());
        last.into_iter().for_each(|cell| cell.append(&mut self.line));
    }

    fn end(&mut self, tag: TagEnd, range: Range<usize>) {
        match tag {
            TagEnd::Paragraph | TagEnd::HtmlBlock => self.end_block(),
            TagEnd::Heading(level) => self.end_heading(level),
            TagEnd::BlockQuote(_) => {
                self.end_block();
                self.writer.close();
                self.styles.pop();
            }
            TagEnd::CodeBlock => self.end_code(),
            TagEnd::List(_) => {
                self.lists.pop();
                self.writer.wants_gap |= self.lists.is_empty();
            }
            TagEnd::FootnoteDefinition => {
                self.end_line();
                self.writer.close();
                self.end_block();
            }
            TagEnd::Item => {
                self.end_line();
                self.writer.close();
            }
            TagEnd::TableCell => {
                let cell = std::mem::take(&mut self.line);
                self.shown_until = self.shown_until.max(range.end);
                if let Some(record) = self.table.as_mut().and_then(|table| table.records.last_mut()) {
                    record.push(cell);
                }
            }
            TagEnd::Table => {
                let rows = self.table.take().unwrap_or_default().rows(
                    self.writer.text_width(),
                    self.writer.full_width(),
                    self.options.theme,
                );
                rows.into_iter().for_each(|row| self.writer.push(row));
                self.end_block();
            }
            TagEnd::Link | TagEnd::Image => self.end_link(range),
            TagEnd::TableHead | TagEnd::TableRow => self.end_record(range),
            TagEnd::Emphasis | TagEnd::Strong | TagEnd::Strikethrough => drop(self.close(range)),
            _ => {}
        }
    }

    /// Shows these bytes of running text, with its atoms in their own form.
    fn prose(&mut self, range: Range<usize>) {
        let mut from = range.start.max(self.typeset_until);
        while let Some((atom, rest)) = self.atoms.split_first().filter(|(atom, _)| atom.bytes.start < range.end) {
            self.atoms = rest;
            if atom.bytes.start < from || atom.bytes.end > self.run_end {
                continue;
            }
            self.show_any(from..atom.bytes.start);
            from = match atom.kind {
                AtomKind::FootnoteReference => {
                    let text = footnotes::shown(&self.text[atom.bytes.clone()]);
                    self.line.push(self.symbol(text, self.role(ColorRole::Link), atom.bytes.clone()));
                    atom.bytes.end
                }
                AtomKind::Formula { is_quoted } => {
                    self.formula(atom.bytes.clone(), is_quoted).unwrap_or(atom.bytes.start)
                }
            };
        }
        self.show_any(from..range.end);
        self.shown_until = range.end;
    }

    /// Shows these bytes in the current style, if there are any.
    fn show_any(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.show(range, self.style());
        }
    }

    /// Typesets the formula at `bytes`, and returns where the text goes on. Returns `None` if it stays as written.
    fn formula(&mut self, mut bytes: Range<usize>, is_quoted: bool) -> Option<usize> {
        // What follows a dollar may yet show that it starts a price or a variable.
        if self.is_growing && bytes.end == self.text.len() && self.text.ends_with('$') {
            return None;
        }
        // In a table, `\|` may be an escaped bar as well as a norm's. Only a norm takes a subscript.
        let source = &self.text[bytes.clone()];
        if self.table.is_some() && source.contains(r"\|") && !source.contains(r"\|_") {
            return None;
        }
        let Found { mut formula, is_display, stands_alone } = formulas::read(self.text, bytes.clone(), is_quoted)?;
        let width = self.writer.full_width().saturating_sub(DISPLAY_INDENT);
        let has_room = is_display && self.table.is_none() && !self.is_in_heading;
        let mut rows = if has_room { formula.display(width)? } else { vec![formula.inline()?] };
        self.typeset_until = bytes.end;
        if let [row] = &rows[..]
            && !(has_room && stands_alone)
        {
            self.line.push(self.symbol(row.trim(), self.style(), bytes.clone()));
            return Some(bytes.end);
        }

        // A full stop or a comma would be left on a row of its own.
        if let Some(mark @ ('.' | ',')) = self.text[bytes.end..self.run_end].chars().next() {
            formula.punctuate(mark);
            if let Some(punctuated) = formula.display(width) {
                rows = punctuated;
                bytes.end += 1;
            }
        }
        let is_tall = rows.len() > 1;
        self.end_line();
        self.writer.wants_gap |= is_tall;
        for text in rows {
            // Slanted or struck out, the parts of brackets and bars would not join.
            for mut row in wrap(&[self.symbol(text, Style::new(), bytes.clone())], width) {
                row.spans.insert(0, Span::gap(DISPLAY_INDENT));
                self.writer.push(row);
            }
        }
        self.writer.wants_gap |= is_tall;
        self.typeset_until = self.text.len() - self.text[bytes.end..].trim_start_matches([' ', '\t']).len();
        Some(self.typeset_until)
    }

    /// A span that stands for these bytes of the text.
    fn symbol(&self, text: impl Into<String>, style: Style, range: Range<usize>) -> Span {
        Span::symbol(text, style, self.offset + range.start..self.offset + range.end)
    }

    /// Shows these bytes of the text as they were written.
    fn show(&mut self, range: Range<usize>, style: Style) {
        self.shown_until = range.end;
        let text = self.text[range.clone()].replace("\r\n", "  ").replace('\n', " ");
        self.line.push(Span::verbatim(text, style, self.offset + range.start));
    }

    fn trimmed_end(&self, range: Range<usize>) -> Range<usize> {
        range.start..range.start + self.text[range].trim_end().len()
    }

    fn code_span(&mut self, range: Range<usize>) {
        let (masked, style) = (&self.masked[range.clone()], self.style().patch(self.role(ColorRole::Code)));
        let inside = masked.trim_matches('`');
        let unpadded = inside.strip_prefix(' ').and_then(|it| it.strip_suffix(' '));
        let inside = unpadded.filter(|it| !it.trim().is_empty()).unwrap_or(inside);
        let start = range.start + (masked.len() - inside.len()) / 2;
        let mut from = start;
        if self.table.is_some() {
            for (escape, _) in inside.match_indices("\\|") {
                self.show(from..start + escape, style);
                from = start + escape + 1;
            }
        }
        self.show(from..start + inside.len(), style);
        self.shown_until = range.end;
    }

    fn code_text(&mut self, parsed: &str, range: Range<usize>) {
        let written = code_as_written(self.text, parsed, range.clone());
        let (text, mut start) = (written.unwrap_or(parsed), written.map(|_| self.offset + range.start));
        let Some(code) = &mut self.code else { return };
        for piece in text.split_inclusive('\n') {
            match code.lines.last_mut().filter(|(line, _)| !line.ends_with('\n')) {
                Some((line, _)) if piece == "\n" => line.push('\n'),
                // The parser made up the line's start, as from half a tab.
                Some((line, source)) => {
                    line.push_str(piece);
                    *source = start.map_or(Source::None, |start| Source::Symbol(start..start + piece.trim_end().len()));
                }
                None => code.lines.push((piece.to_owned(), start.map_or(Source::None, Source::Verbatim))),
            }
            start = start.map(|start| start + piece.len());
        }
    }

    fn end_code(&mut self) {
        let Some(code) = self.code.take() else { return };
        self.code_blocks += 1;
        let label = if self.options.copy_labels { format!("/copy code {}", self.code_blocks) } else { String::new() };
        let language = code.info.text.split([' ', ',', ':']).next().unwrap_or_default().to_lowercase();
        let lines: Vec<&str> = code.lines.iter().map(|(line, _)| line.trim_end_matches(['\r', '\n'])).collect();
        let tokens = self.options.highlighter.highlight(&language, &lines);
        let mut panel = Panel { info: code.info, label, lines: Vec::new() };
        for ((line, source), tokens) in code.lines.iter().zip(tokens) {
            let span = |(range, role): (Range<usize>, ColorRole)| Span {
                source: match source {
                    Source::Verbatim(start) => Source::Verbatim(start + range.start),
                    other => other.clone(),
                },
                text: line[range].to_owned(),
                style: self.role(role),
            };
            panel.lines.push(tokens.into_iter().map(span).collect());
        }
        for row in panel.rows(self.writer.text_width(), self.writer.full_width(), self.options.theme) {
            self.writer.push(row);
        }
        self.end_block();
    }

    fn rule(&mut self, stroke: &str, width: usize, role: ColorRole) {
        self.writer.push(Row::new(vec![Span::new(stroke.repeat(width), self.role(role))]));
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        if !line.is_empty() {
            wrap(&line, self.writer.text_width()).into_iter().for_each(|row| self.writer.push(row));
        }
    }

    fn end_block(&mut self) {
        self.end_line();
        self.writer.wants_gap = true;
    }

    fn role(&self, role: ColorRole) -> Style {
        self.options.theme.style(role)
    }

    fn style(&self) -> Style {
        self.styles.last().copied().unwrap_or_default()
    }

    fn push_style(&mut self, style: Style) {
        self.styles.push(self.style().patch(style));
    }
}
