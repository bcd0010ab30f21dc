//! Splits a streamed reply into reasoning and answer. Nothing here depends on where tokens begin and end.

/// Markers around reasoning, each with the line break that models are trained to write beside it.
#[derive(Debug, PartialEq, Eq)]
pub struct Tags {
    open: &'static str,
    close: &'static str,
    after_open: &'static str,
    before_close: &'static str,
    after_close: &'static str,
}

const fn inline(open: &'static str, close: &'static str) -> Tags {
    Tags { open, close, after_open: "", before_close: "", after_close: "" }
}

/// The known tags. A reply may open with any of them, since Kimi's are ordinary text that its files do not mention.
static TAGS: [Tags; 5] = [
    Tags { after_open: "\n", before_close: "\n", after_close: "\n\n", ..inline("<think>", "</think>") },
    inline("◁think▷", "◁/think▷"),
    Tags { after_open: "\n", ..inline("<|channel>thought", "<channel|>") },
    inline("[THINK]", "[/THINK]"),
    inline("<seed:think>", "</seed:think>"),
];

/// A reply made of several messages, each with a header that says what it is.
#[derive(Debug, PartialEq, Eq)]
pub struct Channels {
    /// The markers that end a header.
    bodies: &'static [&'static str],
    /// The text that marks a header as one of reasoning.
    reasoning_mark: &'static str,
    /// The text between the end of a message and the next header. A prompt ends with it.
    next_turn: &'static str,
    reasoning_header: &'static str,
    answer_header: &'static str,
}

/// Ends one message of a reply in channels, and not the reply.
pub const CHANNEL_END: &str = "<|end|>";

/// The longest header. Longer text has not followed the format, and is taken as the answer.
const MAX_HEADER_BYTES: usize = 160;

static CHANNELS: [Channels; 2] = [
    // gpt-oss
    Channels {
        bodies: &["<|message|>"],
        reasoning_mark: "analysis",
        next_turn: "<|start|>assistant",
        reasoning_header: "<|channel|>analysis<|message|>",
        answer_header: "<|channel|>final<|message|>",
    },
    // Solar Open
    Channels {
        bodies: &["<|think|>", "<|content|>"],
        reasoning_mark: "<|think|>",
        next_turn: "<|begin|>assistant",
        reasoning_header: "<|think|>",
        answer_header: "<|content|>",
    },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Tags(&'static Tags),
    Channels(&'static Channels),
}

impl Format {
    /// The format of a model whose template `mentions` certain markers, if it mentions any.
    pub fn detect(mentions: impl Fn(&str) -> bool) -> Option<Self> {
        let channels = CHANNELS.iter().find(|format| mentions(format.next_turn) && mentions(format.answer_header));
        let tags = || TAGS.iter().find(|tags| mentions(tags.open) || mentions(tags.close));
        channels.map(Self::Channels).or_else(|| tags().map(Self::Tags))
    }

    /// The format of a model whose template shows no markers, by the tokens that its vocabulary `has`.
    pub fn by_vocabulary(has: impl Fn(&str) -> bool) -> Self {
        let kimi = has("<|im_middle|>");
        Self::Tags(&TAGS[usize::from(kimi)])
    }

    /// The text that opens a reply's reasoning.
    pub fn opening(self) -> String {
        match self {
            Self::Tags(tags) => [tags.open, tags.after_open].concat(),
            Self::Channels(channels) => channels.reasoning_header.to_owned(),
        }
    }

    /// The text that closes a reply's reasoning and opens its answer.
    pub fn closing(self) -> String {
        match self {
            Self::Tags(tags) => [tags.before_close, tags.close, tags.after_close].concat(),
            Self::Channels(channels) => [CHANNEL_END, channels.next_turn, channels.answer_header].concat(),
        }
    }

    /// The text that opens the answer of a reply without reasoning.
    pub fn answer_opening(self) -> &'static str {
        match self {
            Self::Tags(_) => "",
            Self::Channels(channels) => channels.answer_header,
        }
    }

    /// The marker that opens a reply's reasoning.
    pub fn open(self) -> &'static str {
        match self {
            Self::Tags(tags) => tags.open,
            Self::Channels(channels) => channels.reasoning_header,
        }
    }

    /// The text between [`Self::close`] and the header of the next message, if messages have headers.
    pub fn next_turn(self) -> &'static str {
        match self {
            Self::Tags(_) => "",
            Self::Channels(channels) => channels.next_turn,
        }
    }

    /// The marker that closes a reply's reasoning.
    pub fn close(self) -> &'static str {
        match self {
            Self::Tags(tags) => tags.close,
            Self::Channels(_) => CHANNEL_END,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// It is not known yet what the text will be.
    Undecided,
    Reasoning,
    Answer,
}

/// Splits one reply. White space around reasoning belongs to the markers, and is left out with them.
#[derive(Clone, Debug)]
pub struct Splitter {
    format: Format,
    part: Part,
    /// Text that may turn out to be a marker, or to stand beside one.
    held: String,
    /// Whether white space is being left out, as no text has followed the last marker yet.
    after_marker: bool,
    /// Whether the reasoning was closed for the model, which may still write the markers that it had in mind.
    interrupted: bool,
}

impl Splitter {
    /// Starts where `prompt` leaves off: inside reasoning if the template has opened it.
    pub fn new(format: Format, prompt: &str) -> Self {
        let prompt = prompt.trim_end();
        let (format, part) = match format {
            Format::Channels(channels) if prompt.ends_with(channels.reasoning_header) => (format, Part::Reasoning),
            Format::Channels(channels) if prompt.ends_with(channels.answer_header) => (format, Part::Answer),
            Format::Channels(_) => (format, Part::Undecided),
            Format::Tags(_) => match TAGS.iter().find(|tags| prompt.ends_with(tags.open)) {
                Some(tags) => (Format::Tags(tags), Part::Reasoning),
                None => (format, Part::Undecided),
            },
        };
        let after_marker = part != Part::Undecided || prompt.ends_with(format.close());
        Self { format, part, held: String::new(), after_marker, interrupted: false }
    }

    /// Starts a reply whose prompt and template are not known, as that of a model on a server.
    pub fn for_unknown_prompt() -> Self {
        Self::new(Format::Tags(&TAGS[0]), "")
    }

    /// Takes the text that follows for the answer, because the reasoning arrives by another way.
    pub fn expect_answer(&mut self) {
        if self.part == Part::Undecided {
            self.enter(Part::Answer, 0);
        }
    }

    /// Releases the text that was held back, and takes what follows for the answer, because a call begins. A header
    /// that is being read is left out.
    pub fn begin_answer(&mut self, emit: &mut dyn FnMut(Part, &str)) {
        self.finish(emit);
        self.resume(Part::Answer);
    }

    /// What has come of the header of a message in channels, while one is being read.
    pub fn header(&self) -> Option<&str> {
        matches!((self.part, self.format), (Part::Undecided, Format::Channels(_))).then_some(&self.held)
    }

    /// Goes on in the middle of `part`.
    pub fn resume(&mut self, part: Part) {
        (self.part, self.after_marker) = (part, false);
    }

    pub fn part(&self) -> Part {
        self.part
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// Whether a control token with this spelling means something here. Others are not text, and are left out.
    pub fn heeds(&self, spelling: &str) -> bool {
        match self.format {
            Format::Channels(_) => self.part == Part::Undecided || spelling == CHANNEL_END,
            Format::Tags(tags) if self.part == Part::Reasoning => spelling == tags.close,
            Format::Tags(_) => self.part == Part::Undecided && TAGS.iter().any(|tags| tags.open.starts_with(spelling)),
        }
    }

    pub fn push(&mut self, text: &str, emit: &mut dyn FnMut(Part, &str)) {
        // More white space beside a tag decides nothing, and searching a long run of it again would be quadratic.
        let only_waits = self.held.ends_with(char::is_whitespace) && text.trim().is_empty();
        self.held.push_str(text);
        if only_waits && matches!(self.format, Format::Tags(_)) {
            return;
        }
        while match (self.part, self.format) {
            (Part::Undecided, Format::Tags(_)) => self.read_opening(),
            (Part::Undecided, Format::Channels(channels)) => self.read_header(channels),
            _ => self.read_body(emit),
        } {}
    }

    /// Ends the reasoning from outside. The model must be given [`Format::closing`].
    pub fn interrupt(&mut self, emit: &mut dyn FnMut(Part, &str)) {
        self.held.truncate(self.held.trim_end().len());
        self.finish(emit);
        (self.part, self.after_marker, self.interrupted) = (Part::Answer, true, true);
    }

    /// Releases the text that was held back.
    pub fn finish(&mut self, emit: &mut dyn FnMut(Part, &str)) {
        let held = std::mem::take(&mut self.held);
        match (self.part, self.format) {
            (Part::Undecided, Format::Channels(_)) => {}
            (Part::Undecided, Format::Tags(_)) => self.send(Part::Answer, &held, emit),
            (part, _) => self.send(part, &held, emit),
        }
    }

    /// Looks for an opening tag. Like `read_header` and `read_body`, it returns whether the held text needs another
    /// look.
    fn read_opening(&mut self) -> bool {
        let text = self.held.trim_start();
        if let Some((tags, rest)) = TAGS.iter().find_map(|tags| Some((tags, text.strip_prefix(tags.open)?))) {
            self.format = Format::Tags(tags);
            self.enter(Part::Reasoning, self.held.len() - rest.len());
        } else if !TAGS.iter().any(|tags| tags.open.starts_with(text)) {
            self.part = Part::Answer;
        }
        self.part != Part::Undecided
    }

    fn read_header(&mut self, channels: &Channels) -> bool {
        let text = self.held.trim_start();
        let starts_well = ["<|", "to="].iter().any(|start| text.starts_with(start) || start.starts_with(text));
        let end = first_of(&self.held, channels.bodies).map(|(start, length)| start + length);
        if !starts_well || end.unwrap_or(self.held.len()) > MAX_HEADER_BYTES {
            self.part = Part::Answer;
        } else if let Some(end) = end {
            let reasons = self.held[..end].contains(channels.reasoning_mark);
            self.enter(if reasons { Part::Reasoning } else { Part::Answer }, end);
        }
        self.part != Part::Undecided
    }

    fn read_body(&mut self, emit: &mut dyn FnMut(Part, &str)) -> bool {
        let (part, reasoning) = (self.part, self.part == Part::Reasoning);
        let (markers, next): (&[&str], _) = match self.format {
            Format::Channels(_) => (&[CHANNEL_END], Part::Undecided),
            Format::Tags(tags) if reasoning => (&[tags.close], Part::Answer),
            Format::Tags(tags) if self.interrupted => (&[tags.open, tags.close], Part::Answer),
            Format::Tags(_) => (&[], Part::Answer),
        };
        let found = first_of(&self.held, markers);
        let end = found.map_or_else(|| unfinished_start(&self.held, markers), |(start, _)| start);
        let length = if reasoning { self.held[..end].trim_end().len() } else { end };
        let text: String = self.held.drain(..length).collect();
        self.send(part, &text, emit);
        match found {
            Some((_, marker)) if part == next => drop(self.held.drain(..marker)),
            Some((start, marker)) => self.enter(next, start + marker - length),
            None => {}
        }
        found.is_some()
    }

    fn enter(&mut self, part: Part, marker_end: usize) {
        self.held.drain(..marker_end);
        (self.part, self.after_marker) = (part, true);
    }

    fn send(&mut self, part: Part, text: &str, emit: &mut dyn FnMut(Part, &str)) {
        let text = if self.after_marker { text.trim_start() } else { text };
        if !text.is_empty() {
            self.after_marker = false;
            emit(part, text);
        }
    }
}

/// The start and the length of the first of `markers` in `text`.
fn first_of(text: &str, markers: &[&str]) -> Option<(usize, usize)> {
    markers.iter().filter_map(|marker| Some((text.find(marker)?, marker.len()))).min()
}

/// The offset at which `text` ends in the beginning of one of `markers`, or else the text's length.
pub fn unfinished_start(text: &str, markers: &[&str]) -> usize {
    let longest = markers.iter().map(|marker| marker.len()).max().unwrap_or(0);
    let mut starts = (text.len().saturating_sub(longest)..text.len()).filter(|&start| text.is_char_boundary(start));
    starts.find(|&start| markers.iter().any(|marker| marker.starts_with(&text[start..]))).unwrap_or(text.len())
}

#[cfg(any(test, fuzzing))]
pub mod properties;
#[cfg(test)]
mod tests;
