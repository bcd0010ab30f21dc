//! The ways in which models write calls, as data. The parser reads by a format, and a grammar can be built from one.

use Piece::{Arguments, Id, Name, OneOf, Text};

/// How one family of models writes the calls of a reply: `open`, the calls with `separator` between them, and `close`.
///
/// The texts are as the model is trained to write them. The parser ignores the white space in and around them.
#[derive(Debug, PartialEq, Eq)]
pub struct CallFormat {
    pub name: &'static str,
    /// The start of `open`, or else of the first call, by which the parser knows that calls begin.
    pub marker: &'static str,
    /// Ordinary text that stands for the marker at the start of the answer.
    pub alias: Option<&'static str>,
    pub place: Place,
    pub open: &'static str,
    pub call: &'static [Piece],
    /// It is absent if a reply can have only one call.
    pub separator: Option<&'static str>,
    pub close: &'static str,
}

impl CallFormat {
    /// The shape of the ids that the model is trained on, if it sees any.
    pub fn id_shape(&self) -> Option<IdShape> {
        self.call.iter().find_map(|piece| match piece {
            Id(shape) => Some(*shape),
            Piece::Object { id: true, .. } => Some(IdShape::Nine),
            _ => None,
        })
    }

    /// The texts that begin calls or end a string. Where the vocabulary has a token in one, only that token counts.
    pub fn delimiters(&self) -> impl Iterator<Item = &'static str> {
        let string_ends = self.call.iter().filter_map(|piece| match piece {
            Arguments(Body::Tagged(tags)) => Some(tags.after_value.trim()),
            Arguments(Body::Gemma) => Some(GEMMA_QUOTE),
            _ => None,
        });
        string_ends.chain([self.marker])
    }
}

/// Where a format's marker counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Anywhere after the reasoning.
    Answer,
    /// In the header of one of the reply's messages.
    Header,
    /// At the start of the answer, if a name and the key of the arguments follow. Other JSON is an answer.
    AnswerStart,
    /// Anywhere, if an offered tool's name follows. The prompt ends with the first marker, and this text follows the
    /// marker of a message that is for the user.
    Recipient(&'static str),
}

/// A part of one call.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Text(&'static str),
    /// Any of these texts. The first is the one that templates write.
    OneOf(&'static [&'static str]),
    /// The tool's name.
    Name,
    /// An id of the model's own making.
    Id(IdShape),
    Arguments(Body),
    /// A JSON object with the tool's name under `name`, and then its arguments under the key `arguments`.
    Object {
        arguments: &'static str,
        /// Whether the object may end with an `id` of nine letters or digits.
        id: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdShape {
    /// The number of the call.
    Number,
    /// Nine letters or digits.
    Nine,
    /// Letters, digits, `_` and `-`.
    Word,
}

/// How a call's arguments are written.
#[derive(Debug, PartialEq, Eq)]
pub enum Body {
    /// A JSON object.
    Json,
    /// Each argument between tags. A string is bare, and any other value is JSON.
    Tagged(Tags),
    /// `{city:<|"|>Oslo<|"|>,days:[1,2]}`: JSON with bare keys, and strings between [`GEMMA_QUOTE`] without escapes.
    Gemma,
    /// `(city="Oslo", days=[1, 2])`, where a value is a literal of Python or of JSON.
    Python,
}

pub const GEMMA_QUOTE: &str = "<|\"|>";

/// One argument is `before_key`, the key, `before_string` or `before_json`, the value, `after_value` and `between`.
/// Exactly the white space that these have beside the value is no part of it.
#[derive(Debug, PartialEq, Eq)]
pub struct Tags {
    pub before_key: &'static str,
    pub before_string: &'static str,
    /// If it equals `before_string`, only the tool's schema tells a string from another value.
    pub before_json: &'static str,
    pub after_value: &'static str,
    pub between: &'static str,
    /// Whether a string may be wrapped in [`CDATA`].
    pub cdata: bool,
}

pub const CDATA: [&str; 2] = ["<![CDATA[", "]]>"];

const fn tags(before_key: &'static str, before_value: &'static str, after_value: &'static str) -> Tags {
    Tags {
        before_key,
        before_string: before_value,
        before_json: before_value,
        after_value,
        between: "\n",
        cdata: false,
    }
}

const JSON: Piece = Arguments(Body::Json);
const OBJECT: Piece = Piece::Object { arguments: "arguments", id: false };

/// A format of calls that follow each other with nothing around them.
const fn series(name: &'static str, marker: &'static str, call: &'static [Piece]) -> CallFormat {
    CallFormat { name, marker, alias: None, place: Place::Answer, open: "", call, separator: Some(""), close: "" }
}

/// A format of a JSON list of calls. `open` is the marker and a bracket.
const fn list(name: &'static str, open: &'static str, close: &'static str) -> CallFormat {
    let marker = open.split_at(open.len() - 1).0;
    CallFormat { open, separator: Some(", "), close, ..series(name, marker, &[OBJECT]) }
}

pub const HERMES: CallFormat = CallFormat {
    separator: Some("\n"),
    ..series("Hermes", "<tool_call>", &[Text("<tool_call>\n"), OBJECT, Text("\n</tool_call>")])
};

pub const QWEN_CODER: CallFormat = CallFormat {
    name: "Qwen3-Coder",
    call: &[
        Text("<tool_call>\n<function="),
        Name,
        Text(">\n"),
        Arguments(Body::Tagged(tags("<parameter=", ">\n", "\n</parameter>"))),
        Text("</function>\n</tool_call>"),
    ],
    ..HERMES
};

pub const GLM_4_5: CallFormat = CallFormat {
    name: "GLM-4.5",
    call: &[
        Text("<tool_call>"),
        Name,
        Text("\n"),
        Arguments(Body::Tagged(tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"))),
        Text("</tool_call>"),
    ],
    ..HERMES
};

pub const GLM_4_7: CallFormat = series(
    "GLM-4.7",
    "<tool_call>",
    &[
        Text("<tool_call>"),
        Name,
        Arguments(Body::Tagged(Tags { between: "", ..tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>") })),
        Text("</tool_call>"),
    ],
);

pub const GEMMA_4: CallFormat =
    series("Gemma 4", "<|tool_call>", &[Text("<|tool_call>call:"), Name, Arguments(Body::Gemma), Text("<tool_call|>")]);

/// The recipient stands before the channel or after it, and `<|call|>` ends the reply.
pub const HARMONY: CallFormat = CallFormat {
    place: Place::Header,
    separator: None,
    ..series(
        "harmony",
        "to=",
        &[
            Text("to=functions."),
            Name,
            OneOf(&["<|channel|>commentary", "<|channel|>analysis", ""]),
            OneOf(&[" json<|message|>", " <|constrain|>json<|message|>", " code<|message|>", "<|message|>"]),
            JSON,
        ],
    )
};

const SOLAR: CallFormat = CallFormat {
    open: "<|tool_calls|>",
    ..series(
        "Solar Open",
        "<|tool_calls|>",
        &[
            Text("<|tool_call:begin|>"),
            Id(IdShape::Word),
            Text("<|tool_call:name|>"),
            Name,
            Text("<|tool_call:args|>"),
            JSON,
            Text("<|tool_call:end|>"),
        ],
    )
};

pub const DEEPSEEK_V3_1: CallFormat = CallFormat {
    open: "<｜tool▁calls▁begin｜>",
    close: "<｜tool▁calls▁end｜>",
    ..series(
        "DeepSeek-V3.1",
        "<｜tool▁calls▁begin｜>",
        &[Text("<｜tool▁call▁begin｜>"), Name, Text("<｜tool▁sep｜>"), JSON, Text("<｜tool▁call▁end｜>")],
    )
};

pub const DEEPSEEK_V3: CallFormat = CallFormat {
    name: "DeepSeek-V3",
    call: &[
        Text("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"),
        Name,
        Text("\n```json\n"),
        JSON,
        Text("\n```<｜tool▁call▁end｜>"),
    ],
    separator: Some("\n"),
    ..DEEPSEEK_V3_1
};

const DEEPSEEK_V3_2: CallFormat = CallFormat {
    name: "DeepSeek-V3.2",
    marker: "<｜DSML｜function_calls>",
    alias: None,
    place: Place::Answer,
    open: "<｜DSML｜function_calls>\n",
    call: &[
        Text("<｜DSML｜invoke name=\""),
        Name,
        Text("\">\n"),
        Arguments(Body::Tagged(Tags {
            before_json: "\" string=\"false\">",
            ..tags("<｜DSML｜parameter name=\"", "\" string=\"true\">", "</｜DSML｜parameter>")
        })),
        Text("</｜DSML｜invoke>"),
    ],
    separator: Some("\n"),
    close: "\n</｜DSML｜function_calls>",
};

pub const MINIMAX: CallFormat = CallFormat {
    name: "MiniMax-M2",
    marker: "<minimax:tool_call>",
    open: "<minimax:tool_call>\n",
    call: &[
        Text("<invoke name=\""),
        Name,
        Text("\">\n"),
        Arguments(Body::Tagged(tags("<parameter name=\"", "\">", "</parameter>"))),
        Text("</invoke>"),
    ],
    close: "\n</minimax:tool_call>",
    ..HERMES
};

const MINICPM: CallFormat = CallFormat {
    name: "MiniCPM5",
    marker: "<function name=\"",
    call: &[
        Text("<function name=\""),
        Name,
        Text("\">"),
        Arguments(Body::Tagged(Tags { between: "", cdata: true, ..tags("<param name=\"", "\">", "</param>") })),
        Text("</function>"),
    ],
    ..HERMES
};

pub const KIMI: CallFormat = CallFormat {
    open: "<|tool_calls_section_begin|>",
    close: "<|tool_calls_section_end|>",
    ..series(
        "Kimi K2",
        "<|tool_calls_section_begin|>",
        &[
            Text("<|tool_call_begin|>functions."),
            Name,
            Text(":"),
            Id(IdShape::Number),
            Text("<|tool_call_argument_begin|>"),
            JSON,
            Text("<|tool_call_end|>"),
        ],
    )
};

pub const MISTRAL_V3: CallFormat = CallFormat {
    call: &[Piece::Object { arguments: "arguments", id: true }],
    ..list("Mistral, version 3", "[TOOL_CALLS][", "]")
};

pub const MISTRAL_V11: CallFormat = series(
    "Mistral, version 11",
    "[TOOL_CALLS]",
    &[Text("[TOOL_CALLS]"), Name, Text("[CALL_ID]"), Id(IdShape::Nine), Text("[ARGS]"), JSON],
);

pub const MISTRAL_V13: CallFormat =
    series("Mistral, version 13", "[TOOL_CALLS]", &[Text("[TOOL_CALLS]"), Name, Text("[ARGS]"), JSON]);

pub const LLAMA_3: CallFormat = CallFormat {
    place: Place::AnswerStart,
    separator: None,
    ..series("Llama 3", "{\"name\": \"", &[Piece::Object { arguments: "parameters", id: false }])
};

/// Granite 3.1 is told to write the marker's token, and writes the alias.
pub const GRANITE_3: CallFormat = CallFormat { alias: Some("<tool_call>"), ..list("Granite 3", "<|tool_call|>[", "]") };

const PHI_4_MINI: CallFormat = list("Phi-4-mini", "<|tool_call|>[", "]<|/tool_call|>");

pub const LFM2: CallFormat =
    CallFormat { call: &[Name, Arguments(Body::Python)], ..list("LFM2", "<|tool_call_start|>[", "]<|tool_call_end|>") };

pub const OLMO_3: CallFormat = CallFormat {
    name: "Olmo 3",
    marker: "<function_calls>",
    open: "<function_calls>",
    call: LFM2.call,
    close: "</function_calls>",
    ..HERMES
};

const GIGACHAT_3: CallFormat = CallFormat {
    open: "<|message_sep|>\n\nfunction call<|role_sep|>\n",
    separator: None,
    ..series("GigaChat 3", "<|message_sep|>\n\nfunction call<|role_sep|>\n", &[OBJECT])
};

const GIGACHAT_3_1: CallFormat =
    CallFormat { name: "GigaChat 3.1", marker: "<|function_call|>", open: "<|function_call|>", ..GIGACHAT_3 };

const FUNCTIONARY_3_2: CallFormat = CallFormat {
    place: Place::Recipient("all\n"),
    ..series("Functionary 3.2", ">>>", &[Text(">>>"), Name, Text("\n"), JSON])
};

/// The formats in the order in which they are tried.
pub static FORMATS: [CallFormat; 28] = [
    HERMES,
    QWEN_CODER,
    GLM_4_5,
    GLM_4_7,
    GEMMA_4,
    HARMONY,
    SOLAR,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    DEEPSEEK_V3_2,
    MINIMAX,
    MINICPM,
    KIMI,
    MISTRAL_V3,
    MISTRAL_V11,
    MISTRAL_V13,
    PHI_4_MINI,
    GRANITE_3,
    LFM2,
    OLMO_3,
    GIGACHAT_3,
    GIGACHAT_3_1,
    list("Nemotron Nano 2", "<TOOLCALL>[", "]</TOOLCALL>"),
    list("Apriel", "<tool_calls>[", "]</tool_calls>"),
    CallFormat { marker: "functools[", ..list("FireFunction", "functools[", "]") },
    series("Functionary 3.1", "<function=", &[Text("<function="), Name, Text(">"), JSON, Text("</function>")]),
    FUNCTIONARY_3_2,
    LLAMA_3,
];
