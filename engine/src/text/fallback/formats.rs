//! The chat formats of the supported families.

use super::{FallbackTemplate, tools};

const NOTHING: &str = "''";

pub const CHATML: FallbackTemplate = FallbackTemplate {
    name: "ChatML",
    markers: &["<|im_start|>"],
    suits: |_| true,
    ends: &["<|im_end|>"],
    needs_bos: false,
    start: NOTHING,
    turns: [r"'<|im_start|>' ~ role ~ '\n' ~ text ~ '<|im_end|>\n'"; 3],
    reply: r"'<|im_start|>assistant\n'",
    tools: &[],
};

/// The formats in the order in which they are tried. A fine-tune keeps the markers of its base model, so the ones that
/// fine-tunes add come first: DeepSeek's and ChatML's before Gemma's, Llama's and Mistral's.
pub static FORMATS: [FallbackTemplate; 33] = [
    QWEN_THINKING,
    OLMO_3_THINK,
    HARMONY,
    GLM_4_5,
    GLM_4_7,
    KIMI,
    MINIMAX,
    GRANITE,
    DEEPSEEK_V3_1,
    DEEPSEEK_V3,
    DEEPSEEK_CODER,
    DEEPSEEK_LLM,
    PHI_4,
    OLMO_3,
    OLMO_2,
    LFM2,
    NEMOTRON_3,
    NEMOTRON_2,
    QWEN_3_5,
    QWEN_3,
    QWEN,
    CHATML,
    GEMMA_4,
    GEMMA,
    PHI_4_MINI,
    PHI_3,
    LLAMA_3,
    OPENCHAT,
    MISTRAL_V7_PIECES,
    MISTRAL_V7,
    MISTRAL_V3_PIECES,
    MISTRAL_V3,
    LLAMA_2,
];

const GEMMA_4: FallbackTemplate = FallbackTemplate {
    name: "Gemma 4's format",
    markers: &["<|turn>"],
    ends: &["<turn|>"],
    needs_bos: true,
    start: r"'<|turn>system\n<|think|>\n<turn|>\n' if enable_thinking and not has_system",
    turns: [
        r"'<|turn>system\n' ~ ('<|think|>\n' if enable_thinking and loop.first) ~ text | trim ~ '<turn|>\n'",
        r"'<|turn>user\n' ~ text | trim ~ '<turn|>\n'",
        r"'<|turn>model\n' ~ text | trim ~ '<turn|>\n'",
    ],
    // The larger models, which have no per-layer embeddings, are trained to find an empty thought without reasoning.
    reply: r"'<|turn>model\n' ~ ('<|channel>thought\n<channel|>' if not (enable_thinking or per_layer_embeddings))",
    tools: &[tools::GEMMA_4],
    ..CHATML
};

const GEMMA: FallbackTemplate = FallbackTemplate {
    name: "the format of Gemma 2 and Gemma 3",
    markers: &["<start_of_turn>"],
    ends: &["<end_of_turn>"],
    needs_bos: true,
    turns: [
        NOTHING,
        r"'<start_of_turn>user\n' ~ (lead ~ '\n\n' if lead) ~ text | trim ~ '<end_of_turn>\n'",
        r"'<start_of_turn>model\n' ~ text | trim ~ '<end_of_turn>\n'",
    ],
    reply: r"'<start_of_turn>model\n'",
    ..CHATML
};

const HARMONY: FallbackTemplate = FallbackTemplate {
    name: "gpt-oss's harmony format",
    markers: &["<|start|>", "<|channel|>", "<|message|>"],
    ends: &["<|return|>", "<|call|>"],
    start: concat!(tools::harmony_header!(), " ~ '<|end|>'"),
    turns: [
        r"'<|start|>developer<|message|># Instructions\n\n' ~ text ~ '\n\n<|end|>'",
        "'<|start|>user<|message|>' ~ text ~ '<|end|>'",
        "'<|start|>assistant<|channel|>final<|message|>' ~ text ~ '<|end|>'",
    ],
    reply: "'<|start|>assistant'",
    tools: &[tools::HARMONY],
    ..CHATML
};

const GLM_4_5: FallbackTemplate = FallbackTemplate {
    name: "GLM-4.5's format",
    suits: |model| model.family == "glm4moe",
    turns: [
        r"'<|system|>\n' ~ text",
        r"'<|user|>\n' ~ text ~ ('/nothink' if not thinks)",
        r"'<|assistant|>\n<think></think>\n' ~ text | trim",
    ],
    reply: r"'<|assistant|>' ~ ('\n<think></think>' if not thinks)",
    tools: &[tools::GLM_4_5],
    ..GLM_4_7
};

const GLM_4_7: FallbackTemplate = FallbackTemplate {
    name: "GLM-4.7's format",
    markers: &["[gMASK]", "<sop>", "<|assistant|>"],
    ends: &["<|user|>", "<|observation|>"],
    start: "'[gMASK]<sop>'",
    turns: ["'<|system|>' ~ text", "'<|user|>' ~ text", "'<|assistant|></think>' ~ text | trim"],
    reply: "'<|assistant|>' ~ ('<think>' if thinks else '</think>')",
    tools: &[tools::GLM_4_7],
    ..CHATML
};

const KIMI: FallbackTemplate = FallbackTemplate {
    name: "Kimi's format",
    markers: &["<|im_middle|>"],
    start: "'<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>' if not has_system",
    turns: ["'<|im_' ~ role ~ '|>' ~ role ~ '<|im_middle|>' ~ text ~ '<|im_end|>'"; 3],
    reply: "'<|im_assistant|>assistant<|im_middle|>'",
    tools: &[tools::KIMI],
    ..CHATML
};

const MINIMAX: FallbackTemplate = FallbackTemplate {
    name: "MiniMax-M2's format",
    markers: &["]~b]"],
    ends: &["[e~["],
    start: r"']~!b[' ~ (']~b]system\nYou are a helpful assistant.[e~[\n' if not has_system)",
    turns: [r"']~b]' ~ ('ai' if role == 'assistant' else role) ~ '\n' ~ text ~ '[e~[\n'"; 3],
    reply: r"']~b]ai\n<think>\n'",
    tools: &[tools::MINIMAX],
    ..CHATML
};

const GRANITE: FallbackTemplate = FallbackTemplate {
    name: "Granite's format",
    markers: &["<|start_of_role|>"],
    ends: &["<|end_of_text|>"],
    turns: [r"'<|start_of_role|>' ~ role ~ '<|end_of_role|>' ~ text ~ '<|end_of_text|>\n'"; 3],
    reply: "'<|start_of_role|>assistant<|end_of_role|>'",
    tools: &[tools::GRANITE_4],
    ..CHATML
};

const DEEPSEEK_V3_1: FallbackTemplate = FallbackTemplate {
    name: "DeepSeek-V3.1's format",
    markers: &["<｜User｜>", "<｜search▁begin｜>"],
    turns: ["text", "'<｜User｜>' ~ text", "'<｜Assistant｜></think>' ~ text ~ '<｜end▁of▁sentence｜>'"],
    reply: "'<｜Assistant｜>' ~ ('<think>' if enable_thinking else '</think>')",
    tools: &[tools::DEEPSEEK_V3_1],
    ..DEEPSEEK_V3
};

const DEEPSEEK_V3: FallbackTemplate = FallbackTemplate {
    name: "the format of DeepSeek-V3 and R1",
    markers: &["<｜User｜>"],
    ends: &["<｜end▁of▁sentence｜>"],
    needs_bos: true,
    turns: ["text", "'<｜User｜>' ~ text", "'<｜Assistant｜>' ~ text ~ '<｜end▁of▁sentence｜>'"],
    reply: "'<｜Assistant｜>'",
    ..CHATML
};

const DEEPSEEK_CODER: FallbackTemplate = FallbackTemplate {
    name: "DeepSeek Coder's format",
    markers: &["<｜begin▁of▁sentence｜>", "<|EOT|>"],
    ends: &["<|EOT|>"],
    turns: ["text", r"'### Instruction:\n' ~ text ~ '\n'", r"'### Response:\n' ~ text ~ '\n<|EOT|>\n'"],
    reply: r"'### Response:\n'",
    ..DEEPSEEK_V3
};

const DEEPSEEK_LLM: FallbackTemplate = FallbackTemplate {
    name: "DeepSeek-V2's format",
    markers: &["<｜begin▁of▁sentence｜>"],
    turns: [r"text ~ '\n\n'", r"'User: ' ~ text ~ '\n\n'", "'Assistant: ' ~ text ~ '<｜end▁of▁sentence｜>'"],
    reply: "'Assistant:'",
    ..DEEPSEEK_V3
};

const PHI_4: FallbackTemplate = FallbackTemplate {
    name: "Phi-4's format",
    // Yi has the first marker too, and uses ChatML.
    markers: &["<|im_sep|>", "<|fim_prefix|>"],
    turns: ["'<|im_start|>' ~ role ~ '<|im_sep|>' ~ text ~ '<|im_end|>'"; 3],
    reply: "'<|im_start|>assistant<|im_sep|>'",
    ..CHATML
};

const PHI_4_MINI: FallbackTemplate = FallbackTemplate {
    name: "Phi-4-mini's format",
    markers: &["<|assistant|>", "<|end|>", "<|tool_call|>"],
    turns: ["'<|' ~ role ~ '|>' ~ text ~ '<|end|>'"; 3],
    reply: "'<|assistant|>'",
    ..PHI_3
};

const PHI_3: FallbackTemplate = FallbackTemplate {
    name: "Phi-3's format",
    markers: &["<|assistant|>", "<|end|>"],
    ends: &["<|end|>"],
    turns: [r"'<|' ~ role ~ '|>\n' ~ text ~ '<|end|>\n'"; 3],
    reply: r"'<|assistant|>\n'",
    ..CHATML
};

/// In a GGUF, Olmo 3 is an OLMo 2 with sliding windows.
const OLMO_3: FallbackTemplate = FallbackTemplate {
    name: "Olmo 3's format",
    suits: |model| model.family.starts_with("olmo") && model.sliding_window,
    ends: &["<|im_end|>", "<|endoftext|>"],
    tools: &[tools::OLMO_3],
    ..CHATML
};

const OLMO_3_THINK: FallbackTemplate = FallbackTemplate {
    name: "Olmo 3 Think's format",
    suits: |model| matches!(model.renderer.as_str(), "olmo3-think" | "olmo3-32b-think"),
    reply: r"'<|im_start|>assistant\n<think>'",
    tools: &[],
    ..OLMO_3
};

/// OLMo 2 has ChatML's markers and is not trained on them. Its own are ordinary text.
const OLMO_2: FallbackTemplate = FallbackTemplate {
    name: "OLMo 2's format",
    markers: &["<|endoftext|>"],
    suits: |model| model.family == "olmo2",
    ends: &["<|endoftext|>"],
    start: "'<|endoftext|>'",
    turns: [r"'<|' ~ role ~ '|>\n' ~ text ~ ('<|endoftext|>' if role == 'assistant') ~ '\n'"; 3],
    reply: r"'<|assistant|>\n'",
    ..CHATML
};

const LFM2: FallbackTemplate = FallbackTemplate {
    name: "LFM2's format",
    suits: |model| model.family.starts_with("lfm2"),
    needs_bos: true,
    tools: &[tools::LFM2],
    ..CHATML
};

const NEMOTRON_3: FallbackTemplate = FallbackTemplate {
    name: "Nemotron 3's format",
    suits: |model| model.family.starts_with("nemotronh"),
    start: r"'<|im_start|>system\n<|im_end|>\n' if not has_system",
    turns: [
        CHATML.turns[0],
        CHATML.turns[1],
        r"'<|im_start|>assistant\n' ~ ('<think></think>' ~ text) | trim ~ '<|im_end|>\n'",
    ],
    reply: r"'<|im_start|>assistant\n<think>' ~ ('\n' if thinks else '</think>')",
    tools: &[tools::NEMOTRON_3],
    ..CHATML
};

const NEMOTRON_2: FallbackTemplate = FallbackTemplate {
    name: "Nemotron Nano 2's format",
    markers: &["<SPECIAL_10>"],
    ends: &["<SPECIAL_12>"],
    start: r"'<SPECIAL_10>System\n' ~ system | trim ~ '\n\n'",
    turns: [
        NOTHING,
        r"'<SPECIAL_11>User\n' ~ text | trim ~ '\n'",
        r"'<SPECIAL_11>Assistant\n' ~ text | trim ~ '\n<SPECIAL_12>\n'",
    ],
    reply: r"'<SPECIAL_11>Assistant\n<think>' ~ ('\n' if thinks else '</think>')",
    tools: &[],
    ..NEMOTRON_3
};

const QWEN_3_5: FallbackTemplate = FallbackTemplate {
    name: "Qwen3.5's format",
    suits: |model| model.family.starts_with("qwen35"),
    turns: [r"'<|im_start|>' ~ role ~ '\n' ~ text | trim ~ '<|im_end|>\n'"; 3],
    reply: r"'<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if not thinks)",
    tools: &[tools::QWEN_3_5],
    ..CHATML
};

/// Only the first Qwen3 models can switch their reasoning. The later ones have a longer context.
const QWEN_3: FallbackTemplate = FallbackTemplate {
    name: "Qwen3's format",
    markers: &["<|im_start|>", "<think>"],
    suits: |model| matches!(model.family.as_str(), "qwen3" | "qwen3moe") && model.context < 1 << 18,
    reply: r"'<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if not thinks)",
    tools: &[tools::QWEN],
    ..CHATML
};

const QWEN_THINKING: FallbackTemplate = FallbackTemplate {
    name: "the format of Qwen's Thinking models",
    suits: |model| model.renderer == "qwen3-vl-thinking",
    reply: r"'<|im_start|>assistant\n<think>\n'",
    tools: &[tools::QWEN],
    ..CHATML
};

/// A file does not tell an Instruct model from a Thinking one, so the model is left to open its own reasoning.
const QWEN: FallbackTemplate = FallbackTemplate {
    name: "Qwen's format",
    suits: |model| model.family.starts_with("qwen"),
    tools: &[tools::QWEN_CODER, tools::QWEN],
    ..CHATML
};

const LLAMA_3: FallbackTemplate = FallbackTemplate {
    name: "Llama 3's format",
    markers: &["<|start_header_id|>"],
    ends: &["<|eot_id|>"],
    needs_bos: true,
    turns: [r"'<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' ~ text | trim ~ '<|eot_id|>'"; 3],
    reply: r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    tools: &[tools::LLAMA_3],
    ..CHATML
};

const OPENCHAT: FallbackTemplate = FallbackTemplate {
    name: "OpenChat's format",
    markers: &["<|end_of_turn|>"],
    ends: &["<|end_of_turn|>"],
    needs_bos: true,
    turns: ["'GPT4 Correct ' ~ role | title ~ ': ' ~ text ~ '<|end_of_turn|>'"; 3],
    reply: "'GPT4 Correct Assistant:'",
    ..CHATML
};

/// With a SentencePiece vocabulary, which has the token `▁`, Mistral's formats put a space before each text.
const MISTRAL_V7_PIECES: FallbackTemplate = FallbackTemplate {
    markers: &["[SYSTEM_PROMPT]", "▁"],
    turns: ["'[SYSTEM_PROMPT] ' ~ text ~ '[/SYSTEM_PROMPT]'", "'[INST] ' ~ text ~ '[/INST]'", "' ' ~ text ~ '</s>'"],
    tools: &[],
    ..MISTRAL_V7
};

const MISTRAL_V7: FallbackTemplate = FallbackTemplate {
    name: "Mistral's format, version 7",
    markers: &["[SYSTEM_PROMPT]"],
    turns: ["'[SYSTEM_PROMPT]' ~ text ~ '[/SYSTEM_PROMPT]'", "'[INST]' ~ text ~ '[/INST]'", "text ~ '</s>'"],
    tools: &[tools::MISTRAL_V13, tools::MISTRAL_V11, tools::MISTRAL_V7],
    ..LLAMA_2
};

const MISTRAL_V3_PIECES: FallbackTemplate = FallbackTemplate {
    markers: &["[INST]", "▁"],
    turns: [
        NOTHING,
        r"'[INST] ' ~ (system ~ '\n\n' if system and loop.last) ~ text ~ '[/INST]'",
        "' ' ~ text | trim ~ '</s>'",
    ],
    ..MISTRAL_V3
};

const MISTRAL_V3: FallbackTemplate = FallbackTemplate {
    name: "Mistral's format, version 3",
    markers: &["[INST]"],
    turns: [NOTHING, r"'[INST]' ~ (system ~ '\n\n' if system and loop.last) ~ text ~ '[/INST]'", "text ~ '</s>'"],
    ..LLAMA_2
};

/// Llama 2, Code Llama and the first Mistrals have no markers of their own, and all read `[INST]` as ordinary text.
const LLAMA_2: FallbackTemplate = FallbackTemplate {
    name: "Llama 2's format",
    markers: &["<s>", "</s>"],
    ends: &["</s>"],
    needs_bos: true,
    turns: [
        NOTHING,
        r"'[INST] ' ~ (('<<SYS>>\n' ~ lead | trim ~ '\n<</SYS>>\n\n' if lead) ~ text) | trim ~ ' [/INST]'",
        "' ' ~ text | trim ~ ' </s><s>'",
    ],
    reply: NOTHING,
    ..CHATML
};
