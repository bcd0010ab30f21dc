//! What the built-in formats write for tools, calls and results. The wording is that which each family is trained on.

use sconce_protocol::Tool;

use super::{ModelTraits, declarations};
use crate::text::calls::{self, CallFormat, spaced_json};
use crate::text::tools::{CallsAs, Conventions, Declare, Listing, function, wrapped};

/// A format's additions for tools. Its Jinja expressions have the variables of
/// [`FallbackTemplate`](super::FallbackTemplate), and these:
///
/// - `declared`, which is what `declare` has written, and `instructions`, the system prompt at the start;
/// - `calls`, as `format` writes them, and `reasoning`, which is empty unless the turn `is_current`;
/// - `is_first` and `is_last`, of a result among those that follow each other, and `after_result`.
pub struct ToolPrompt {
    /// The tokens that a vocabulary must have.
    pub(super) markers: &'static [&'static str],
    pub(super) suits: fn(&ModelTraits) -> bool,
    format: &'static CallFormat,
    declare: Declare,
    /// It replaces the format's start, and the system prompt there.
    pub(super) head: &'static str,
    /// A turn of the assistant that has calls.
    pub(super) calling: &'static str,
    pub(super) result: &'static str,
    /// The answer after a result, if results lie within the assistant's turn. The prompt then ends with the result.
    pub(super) answer_in_turn: Option<&'static str>,
}

impl ToolPrompt {
    pub fn conventions(&self) -> Conventions {
        Conventions {
            listing: Listing::Declared(self.declare),
            calls: CallsAs::Text,
            takes_several: self.format.separator.is_some(),
            ..Conventions::usual(self.format)
        }
    }
}

fn json_lines(tools: &[Tool], _: &CallFormat) -> String {
    tools.iter().map(|tool| format!("\n{}", spaced_json(&wrapped(tool)))).collect()
}

fn json_list(tools: &[Tool], _: &CallFormat) -> String {
    spaced_json(&tools.iter().map(wrapped).collect())
}

/// The introduction that Qwen and GLM share, up to the example of a call.
macro_rules! signatures {
    () => {
        r"'# Tools\n\nYou may call one or more functions to assist with the user query.\n\n'
            ~ 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>' ~ declared
            ~ '\n</tools>\n\nFor each function call, '"
    };
}

macro_rules! hermes_example {
    () => {
        r#" ~ 'return a json object with function name and arguments within <tool_call></tool_call> XML tags:\n'
            ~ '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'"#
    };
}

/// The tools and the instructions of Qwen3.5 and Nemotron 3.
macro_rules! function_tags {
    () => {
        r"'# Tools\n\nYou have access to the following functions:\n\n<tools>' ~ declared ~ '\n</tools>\n\n'
            ~ 'If you choose to call a function ONLY reply in the following format with NO suffix:\n\n<tool_call>\n'
            ~ '<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n'
            ~ '<parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\n'
            ~ 'multiple lines\n</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n'
            ~ '- Function calls MUST follow the specified format: an inner <function=...></function> block must be '
            ~ 'nested within <tool_call></tool_call> XML tags\n'"
    };
}

macro_rules! last_reminders {
    () => {
        r" ~ '- Required parameters MUST be specified\n- You may provide optional reasoning for your function call in '
            ~ 'natural language BEFORE the function call, but NOT after\n- If there is no function call available, '
            ~ 'answer the question like normal with your current knowledge and do not tell the user about function '
            ~ 'calls\n</IMPORTANT>'"
    };
}

pub const QWEN: ToolPrompt = ToolPrompt {
    markers: &["<tool_call>"],
    suits: |_| true,
    format: &calls::HERMES,
    declare: json_lines,
    head: concat!(
        r"'<|im_start|>system\n' ~ (instructions ~ '\n\n' if instructions) ~ ",
        signatures!(),
        hermes_example!(),
        r" ~ '<|im_end|>\n'"
    ),
    calling: r"'<|im_start|>assistant\n' ~ ('<think>\n' ~ reasoning ~ '\n</think>\n\n' if reasoning)
        ~ (text ~ '\n' if text) ~ calls ~ '<|im_end|>\n'",
    result: r"('<|im_start|>user' if is_first) ~ '\n<tool_response>\n' ~ text ~ '\n</tool_response>'
        ~ ('<|im_end|>\n' if is_last)",
    answer_in_turn: None,
};

pub const QWEN_3_5: ToolPrompt = ToolPrompt {
    format: &calls::QWEN_CODER,
    head: concat!(
        r"'<|im_start|>system\n' ~ ",
        function_tags!(),
        last_reminders!(),
        r" ~ ('\n\n' ~ instructions | trim if instructions) ~ '<|im_end|>\n'"
    ),
    calling: r"'<|im_start|>assistant\n' ~ ('<think>\n' ~ reasoning ~ '\n</think>\n\n' if is_current)
        ~ (text | trim ~ '\n\n' if text) ~ calls ~ '<|im_end|>\n'",
    ..QWEN
};

pub const QWEN_CODER: ToolPrompt = ToolPrompt {
    suits: |model| model.renderer == "qwen3-coder",
    declare: declarations::qwen_coder,
    head: concat!(
        r"'<|im_start|>system\n'
            ~ (instructions or 'You are Qwen, a helpful AI assistant that can interact with a computer to solve tasks.')
            ~ '\n\n# Tools\n\nYou have access to the following tools:\n\n<tools>' ~ declared ~ '\n</tools>\n\n'
            ~ 'If you choose to call a tool ONLY reply in the following format with NO suffix:\n\n<tool_call>\n'
            ~ '<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n'
            ~ '<parameter=example_parameter_2>\nvalue_2\n</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\n'
            ~ 'Reminder:\n- Function calls MUST follow the specified format: the tool calling block MUST begin with an '
            ~ 'opening <tool_call> tag and end with a closing </tool_call> tag.\n'",
        last_reminders!(),
        r" ~ '<|im_end|>\n'"
    ),
    calling: r"'<|im_start|>assistant\n' ~ (text | trim ~ '\n\n' if text) ~ calls ~ '<|im_end|>\n'",
    result: r"('<|im_start|>user\n' if is_first) ~ '<tool_response>\n' ~ text ~ '\n</tool_response>\n'
        ~ ('<|im_end|>\n' if is_last)",
    ..QWEN_3_5
};

pub const NEMOTRON_3: ToolPrompt = ToolPrompt {
    declare: declarations::nemotron,
    head: concat!(
        r"'<|im_start|>system\n' ~ (instructions ~ '\n\n' if instructions) ~ ",
        function_tags!(),
        last_reminders!(),
        r" ~ '<|im_end|>\n'"
    ),
    calling: r"'<|im_start|>assistant\n'
        ~ (('<think>\n' ~ reasoning ~ '\n</think>\n' if reasoning else '<think></think>') ~ text) | trim
        ~ '\n' ~ calls ~ '\n<|im_end|>\n'",
    result: QWEN_CODER.result,
    ..QWEN_3_5
};

pub const GRANITE_4: ToolPrompt = ToolPrompt {
    head: concat!(
        r"'<|start_of_role|>system<|end_of_role|>' ~ (instructions ~ '\n\n' if instructions)
            ~ 'You are a helpful assistant with access to the following tools. You may call one or more tools to '
            ~ 'assist with the user query.\n\nYou are provided with function signatures within <tools></tools> XML '
            ~ 'tags:\n<tools>' ~ declared ~ '\n</tools>\n\nFor each tool call, '",
        hermes_example!(),
        r" ~ '. If a tool does not exist in the provided list of tools, notify the user that you do not have the '
            ~ 'ability to fulfill the request.<|end_of_text|>\n'"
    ),
    calling: r"'<|start_of_role|>assistant<|end_of_role|>' ~ (text ~ '\n' if text) ~ calls ~ '<|end_of_text|>\n'",
    result: r"('<|start_of_role|>user<|end_of_role|>' if is_first) ~ '\n<tool_response>\n' ~ text
        ~ '\n</tool_response>' ~ ('<|end_of_text|>\n' if is_last)",
    ..QWEN
};

pub const GLM_4_5: ToolPrompt = ToolPrompt {
    format: &calls::GLM_4_5,
    head: concat!(
        r"'[gMASK]<sop><|system|>\n' ~ ",
        signatures!(),
        r" ~ 'output the function name and arguments within the following XML format:\n<tool_call>{function-name}\n'
            ~ '<arg_key>{arg-key-1}</arg_key>\n<arg_value>{arg-value-1}</arg_value>\n<arg_key>{arg-key-2}</arg_key>\n'
            ~ '<arg_value>{arg-value-2}</arg_value>\n...\n</tool_call>' ~ ('<|system|>\n' ~ instructions if has_system)"
    ),
    calling: r"'<|assistant|>\n<think>' ~ reasoning ~ '</think>' ~ ('\n' ~ text | trim if text) ~ '\n' ~ calls",
    result: r"('<|observation|>' if is_first) ~ '\n<tool_response>\n' ~ text ~ '\n</tool_response>'",
    ..QWEN
};

pub const GLM_4_7: ToolPrompt = ToolPrompt {
    format: &calls::GLM_4_7,
    head: concat!(
        r"'[gMASK]<sop><|system|>\n' ~ ",
        signatures!(),
        r" ~ 'output the function name and arguments within the following XML format:\n<tool_call>{function-name}'
            ~ '<arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}</arg_value><arg_key>{arg-key-2}</arg_key>'
            ~ '<arg_value>{arg-value-2}</arg_value>...</tool_call>' ~ ('<|system|>' ~ instructions if has_system)"
    ),
    calling: "'<|assistant|>' ~ ('<think>' ~ reasoning if reasoning) ~ '</think>' ~ text | trim ~ calls",
    result: "('<|observation|>' if is_first) ~ '<tool_response>' ~ text ~ '</tool_response>'",
    ..QWEN
};

pub const GEMMA_4: ToolPrompt = ToolPrompt {
    markers: &["<|tool_call>"],
    format: &calls::GEMMA_4,
    declare: declarations::gemma,
    head: r"'<|turn>system\n' ~ ('<|think|>\n' if enable_thinking) ~ instructions | trim ~ declared ~ '<turn|>\n'",
    calling: r"('<|turn>model\n' if not after_result)
        ~ ('<|channel>thought\n' ~ reasoning ~ '\n<channel|>' if reasoning) ~ text | trim ~ calls",
    result: r#"'<|tool_response>response:' ~ message.name ~ '{value:<|"|>' ~ text ~ '<|"|>}<tool_response|>'"#,
    answer_in_turn: Some(r"text | trim ~ '<turn|>\n'"),
    ..QWEN
};

/// The start of every prompt of gpt-oss. The model is trained on it word for word, and reads its reasoning effort there.
macro_rules! harmony_header {
    () => {
        r"'<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n'
            ~ 'Knowledge cutoff: 2024-06\nCurrent date: ' ~ strftime_now('%Y-%m-%d')
            ~ '\n\nReasoning: ' ~ reasoning_effort | default('medium')
            ~ '\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.'"
    };
}
pub(super) use harmony_header;

pub const HARMONY: ToolPrompt = ToolPrompt {
    markers: &["<|call|>"],
    format: &calls::HARMONY,
    declare: declarations::typescript,
    head: concat!(
        harmony_header!(),
        r#" ~ "\nCalls to these tools must go to the commentary channel: 'functions'.<|end|>"
            ~ '<|start|>developer<|message|>' ~ ('# Instructions\n\n' ~ instructions ~ '\n\n' if instructions)
            ~ '# Tools\n\n## functions\n\nnamespace functions {\n\n' ~ declared ~ '} // namespace functions<|end|>'"#
    ),
    calling: "('<|start|>assistant<|channel|>analysis<|message|>' ~ reasoning ~ '<|end|>' if reasoning)
        ~ ('<|start|>assistant<|channel|>commentary<|message|>' ~ text ~ '<|end|>' if text)
        ~ '<|start|>assistant ' ~ calls ~ '<|call|>'",
    result: "'<|start|>functions.' ~ message.name ~ ' to=assistant<|channel|>commentary<|message|>' ~ text | tojson
        ~ '<|end|>'",
    ..QWEN
};

pub const KIMI: ToolPrompt = ToolPrompt {
    markers: &["<|tool_calls_section_begin|>"],
    format: &calls::KIMI,
    declare: json_list,
    head: "'<|im_system|>tool_declare<|im_middle|>' ~ declared ~ '<|im_end|><|im_system|>system<|im_middle|>'
        ~ (instructions if has_system else 'You are a helpful assistant') ~ '<|im_end|>'",
    calling: "'<|im_assistant|>assistant<|im_middle|>' ~ ('<think>' ~ reasoning ~ '</think>' if reasoning) ~ text
        ~ calls ~ '<|im_end|>'",
    result: r"'<|im_system|>tool<|im_middle|>## Return of ' ~ message.tool_call_id ~ '\n' ~ text ~ '<|im_end|>'",
    ..QWEN
};

pub const MINIMAX: ToolPrompt = ToolPrompt {
    markers: &["<minimax:tool_call>"],
    format: &calls::MINIMAX,
    declare: |tools, _| tools.iter().map(|tool| format!("<tool>{}</tool>\n", spaced_json(&function(tool)))).collect(),
    head: r#"']~!b[]~b]system\n' ~ (instructions or 'You are a helpful assistant.')
        ~ '\n\n# Tools\nYou may call one or more tools to assist with the user query.\n'
        ~ 'Here are the tools available in JSONSchema format:\n\n<tools>\n' ~ declared ~ '</tools>\n\n'
        ~ 'When making tool calls, use XML format to invoke tools and pass parameters:\n\n<minimax:tool_call>\n'
        ~ '<invoke name="tool-name-1">\n<parameter name="param-key-1">param-value-1</parameter>\n'
        ~ '<parameter name="param-key-2">param-value-2</parameter>\n...\n</invoke>\n</minimax:tool_call>[e~[\n'"#,
    calling: r"']~b]ai\n' ~ ('<think>\n' ~ reasoning ~ '\n</think>\n\n' if reasoning) ~ text ~ '\n' ~ calls ~ '[e~[\n'",
    result: r"(']~b]tool' if is_first) ~ '\n<response>' ~ text ~ '</response>' ~ ('[e~[\n' if is_last)",
    ..QWEN
};

pub const DEEPSEEK_V3_1: ToolPrompt = ToolPrompt {
    markers: &["<｜tool▁calls▁begin｜>"],
    format: &calls::DEEPSEEK_V3_1,
    declare: declarations::deepseek,
    head: r"(instructions ~ '\n\n' if instructions) ~ declared",
    calling: "('<｜Assistant｜></think>' if not after_result) ~ text ~ calls ~ '<｜end▁of▁sentence｜>'",
    result: "'<｜tool▁output▁begin｜>' ~ text ~ '<｜tool▁output▁end｜>'",
    answer_in_turn: Some("text ~ '<｜end▁of▁sentence｜>'"),
    ..QWEN
};

pub const LFM2: ToolPrompt = ToolPrompt {
    markers: &["<|tool_call_start|>"],
    format: &calls::LFM2,
    declare: json_list,
    head: r"'<|im_start|>system\n' ~ (instructions ~ '\n' if instructions) ~ 'List of tools: ' ~ declared
        ~ '<|im_end|>\n'",
    calling: r"'<|im_start|>assistant\n' ~ ('<think>' ~ reasoning ~ '</think>' if reasoning) ~ text ~ calls
        ~ '<|im_end|>\n'",
    result: r"'<|im_start|>tool\n' ~ text ~ '<|im_end|>\n'",
    ..QWEN
};

pub const OLMO_3: ToolPrompt = ToolPrompt {
    markers: &["<function_calls>"],
    format: &calls::OLMO_3,
    head: r"'<|im_start|>system\n' ~ (instructions or 'You are a helpful function-calling AI assistant. You are '
        ~ 'provided with function signatures within <functions></functions> XML tags. You may call one or more '
        ~ 'functions to assist with the user query. Output any function calls within <function_calls></function_calls> '
        ~ 'XML tags. Do not make assumptions about what values to plug into functions.')
        ~ '<functions>' ~ declared ~ '</functions><|im_end|>\n'",
    result: r"'<|im_start|>environment\n' ~ text ~ '<|im_end|>\n'",
    ..LFM2
};

/// Llama 3.1 was the first to have tools, and this token.
pub const LLAMA_3: ToolPrompt = ToolPrompt {
    markers: &["<|python_tag|>"],
    format: &calls::LLAMA_3,
    declare: |tools, _| tools.iter().map(|tool| declarations::indented_json(&wrapped(tool)) + "\n\n").collect(),
    head: r#"'<|start_header_id|>system<|end_header_id|>\n\nEnvironment: ipython\n'
        ~ 'Cutting Knowledge Date: December 2023\nToday Date: ' ~ strftime_now('%d %b %Y') ~ '\n\n'
        ~ 'You have access to the following functions. To call a function, please respond with JSON for a function '
        ~ 'call.Respond in the format {"name": function name, "parameters": dictionary of argument name and its value}.'
        ~ 'Do not use variables.\n\n' ~ declared ~ instructions | trim ~ '<|eot_id|>'"#,
    calling: r"'<|start_header_id|>assistant<|end_header_id|>\n\n' ~ calls ~ '<|eot_id|>'",
    result: r"'<|start_header_id|>ipython<|end_header_id|>\n\n' ~ text | tojson ~ '<|eot_id|>'",
    ..QWEN
};

/// Ministral 3 and Magistral have the token for reasoning, which came with version 13.
pub const MISTRAL_V13: ToolPrompt = ToolPrompt {
    markers: &["[ARGS]", "[THINK]"],
    format: &calls::MISTRAL_V13,
    declare: json_list,
    head: "('[SYSTEM_PROMPT]' ~ instructions ~ '[/SYSTEM_PROMPT]' if has_system)
        ~ '[AVAILABLE_TOOLS]' ~ declared ~ '[/AVAILABLE_TOOLS]'",
    calling: "text ~ calls ~ '</s>'",
    result: "'[TOOL_RESULTS]' ~ text ~ '[/TOOL_RESULTS]'",
    ..QWEN
};

pub const MISTRAL_V11: ToolPrompt = ToolPrompt {
    markers: &["[ARGS]", "[CALL_ID]"],
    format: &calls::MISTRAL_V11,
    result: "'[TOOL_RESULTS]' ~ message.tool_call_id ~ '[TOOL_CONTENT]' ~ text ~ '[/TOOL_RESULTS]'",
    ..MISTRAL_V13
};

pub const MISTRAL_V7: ToolPrompt =
    ToolPrompt { markers: &["[TOOL_CONTENT]"], format: &calls::MISTRAL_V3, ..MISTRAL_V11 };
