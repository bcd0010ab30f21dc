//! Real checkpoints that recite a script. Attention and the MLP are zero, so the output matrix alone decides which
//! token follows each token.

use std::fs;
use std::path::Path;

use serde_json::{Map, json};

const WIDTH: usize = 288;

/// Writes a model in which each token leads to the next one of its chain. A piece of one byte is that byte's token, and
/// a longer one is an added token. `<|im_end|>` is the declared end token, and follows every token that no chain goes
/// on from.
pub fn write_reciting(folder: &Path, template: &str, chains: &[&[&[u8]]]) {
    let mut added: Vec<&[u8]> = vec![b"<|im_end|>", b"<|im_start|>"];
    let mut next = [256; WIDTH];
    for chain in chains {
        let mut ids = Vec::new();
        for &piece in *chain {
            if piece.len() > 1 && !added.contains(&piece) {
                added.push(piece);
            }
            ids.push(added.iter().position(|&known| known == piece).map_or(piece[0].into(), |index| 256 + index));
        }
        ids.windows(2).for_each(|pair| next[pair[0]] = pair[1]);
    }

    let config = json!({
        "model_type": "llama", "vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": 32, "head_dim": 32,
        "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "rope_theta": 1e4, "tie_word_embeddings": false, "eos_token_id": 256,
    });
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("chat_template.jinja"), template).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer(&added)).unwrap();
    fs::write(folder.join("model.safetensors"), weights(&next)).unwrap();
}

/// [`write_reciting`] for scripts that are text, with `~` between the pieces of a chain.
pub fn write_saying(folder: &Path, template: &str, chains: &[&str]) {
    let chains: Vec<Vec<_>> = chains.iter().map(|chain| chain.split('~').map(str::as_bytes).collect()).collect();
    write_reciting(folder, template, &chains.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

fn tokenizer(added: &[&[u8]]) -> String {
    let bytes: Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
    let entry = |(id, piece): (usize, &&[u8])| json!({"id": id, "content": str::from_utf8(piece).unwrap(), "special": piece.ends_with(b"|>")});
    let model = json!({"type": "BPE", "vocab": bytes, "merges": [], "byte_fallback": true});
    let added: Vec<_> = (256..).zip(added).map(entry).collect();
    json!({"added_tokens": added, "model": model, "decoder": {"type": "ByteFallback"}}).to_string()
}

fn weights(next: &[usize; WIDTH]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    let mut add = |name: &str, shape: &[usize], value: &dyn Fn(usize, usize) -> bool| {
        let start = data.len();
        let values = (0..shape.iter().product()).map(|index| f32::from(value(index / WIDTH, index % WIDTH)));
        data.extend(values.flat_map(f32::to_le_bytes));
        header.insert(
            format!("{name}.weight"),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]}),
        );
    };
    add("model.embed_tokens", &[WIDTH, WIDTH], &|token, column| token == column);
    add("lm_head", &[WIDTH, WIDTH], &|token, previous| next[previous] == token);
    for norm in ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"] {
        add(norm, &[WIDTH], &|_, _| true);
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"] {
        add(&format!("model.layers.0.{name}_proj"), &[32, WIDTH], &|_, _| false);
    }
    for name in ["self_attn.o", "mlp.down"] {
        add(&format!("model.layers.0.{name}_proj"), &[WIDTH, 32], &|_, _| false);
    }
    let mut header = serde_json::to_vec(&header).unwrap();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}
