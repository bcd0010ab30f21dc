//! Each family's tensors, gathered into the steps of the one tower. The first spelling of a name is that of the published
//! checkpoints, and the others are those of MLX and of other versions of transformers.

use super::module::Module;
use crate::backend::{Norm, Pointwise};
use crate::family::vision::{VisionFamily, VisionSpec};
use crate::model::vision::weights::{
    Attention, Block, FeedForward, Mlp, PixelLayout, Projection, Reach, Step, TowerWeights,
};
use crate::weights::{Linear, Vector};

/// The epsilons of norms that no config key sets: PyTorch's default, and the one that most mergers name.
const PYTORCH_EPSILON: f32 = 1e-5;
const MERGER_EPSILON: f32 = 1e-6;

/// The returned weights may be run only if no error was reported.
pub fn load(root: &Module, spec: &VisionSpec) -> TowerWeights {
    match spec.family {
        VisionFamily::SmolVlm => smolvlm(root, spec),
        VisionFamily::Qwen => qwen(root, spec),
        VisionFamily::Gemma3 => gemma3(root, spec),
        VisionFamily::Gemma4 => gemma4(root, spec),
        VisionFamily::Gemma4Unified => gemma4_unified(root, spec),
        VisionFamily::KimiVl => kimi_vl(root, spec),
        VisionFamily::MiniCpm => minicpm(root, spec),
        VisionFamily::YoutuVl => youtu_vl(root, spec),
    }
}

fn project(linear: Linear) -> Step {
    Step::Project(Box::new(linear.into()))
}

/// The number of patches in a cell.
fn cell_area(spec: &VisionSpec) -> usize {
    spec.cell_patches().pow(2)
}

fn layer_norm(module: &Module, spec: &VisionSpec) -> Norm {
    module.layer_norm(spec.hidden, spec.blocks.norm_epsilon)
}

/// An RMS norm that has no weights.
fn bare_norm(length: usize, spec: &VisionSpec) -> Norm {
    Norm { weights: Vector::ones(length), epsilon: spec.blocks.norm_epsilon, bias: None }
}

/// A stem of a convolution with a bias, and a table.
fn stem(convolution: &Module, table: &Module, spec: &VisionSpec) -> Vec<Step> {
    let bias = Some(convolution.at("bias").vector(spec.hidden));
    vec![project(Linear { bias, ..convolution.convolution(spec) }), Step::AddPositions(table.table(spec))]
}

/// Attention after a layer norm, with biases.
fn plain_attention(block: &Module, spec: &VisionSpec, norm: &str, reach: Reach) -> Attention {
    let (hidden, width) = (spec.hidden, spec.blocks.heads * spec.blocks.head_width);
    let own = Some(block.any(&["self_attn", "attn"])).filter(Module::exists).unwrap_or(block.clone());
    let fused = own.any(&["qkv", "wqkv"]);
    let is_usually_fused = matches!(spec.family, VisionFamily::Qwen | VisionFamily::KimiVl);
    let inputs = if fused.exists() || is_usually_fused && !own.any(&["wq", "q"]).exists() {
        let fused = fused.affine(3 * width, hidden);
        [0, 1, 2].map(|part| fused.slice(part * width..(part + 1) * width))
    } else {
        [["q_proj", "wq", "q"], ["k_proj", "wk", "k"], ["v_proj", "wv", "v"]]
            .map(|name| own.any(&name).affine(width, hidden))
    };
    let output = match spec.family {
        VisionFamily::Qwen => "proj",
        VisionFamily::KimiVl => "wo",
        _ => "out_proj",
    };
    Attention {
        norm: layer_norm(&block.at(norm), spec),
        inputs: inputs.map(Projection::from),
        head_norms: None,
        output: own.at(output).affine(hidden, width).into(),
        post_norm: None,
        reach,
    }
}

/// Blocks of attention and an ungated MLP. `names` are those of the two norms and of the MLP's two projections.
fn plain_blocks(list: &Module, spec: &VisionSpec, names: [&str; 4]) -> Vec<Block> {
    let (hidden, width, [first_norm, second_norm, up, down]) = (spec.hidden, spec.blocks.mlp_width, names);
    let block = |index: usize| {
        let block = list.at(&index.to_string());
        let is_windowed = spec.blocks.windows.as_ref().is_some_and(|it| !it.full_blocks.contains(&index));
        let attention =
            plain_attention(&block, spec, first_norm, if is_windowed { Reach::Window } else { Reach::View });
        let mlp = Mlp {
            norm: layer_norm(&block.at(second_norm), spec),
            gate: None,
            up: block.at("mlp").at(up).affine(width, hidden).into(),
            down: block.at("mlp").at(down).affine(hidden, width).into(),
            post_norm: None,
        };
        Block { attention, feed_forward: FeedForward::Mlp(Box::new(mlp)), deepstack: None }
    };
    (0..spec.blocks.count).map(block).collect()
}

/// The end of most projectors: a square linear layer, exact GELU, and another linear layer.
fn merger_mlp(merger: &Module, [first, second]: [&str; 2], inputs: usize, outputs: usize) -> [Step; 3] {
    let (first, second) = (merger.at(first).affine(inputs, inputs), merger.at(second).affine(outputs, inputs));
    [project(first), Step::Map(Pointwise::ExactGelu), project(second)]
}

/// SigLIP's blocks, and its last norm as the start of a projector. The caller gives the `stem`.
fn siglip_encoder(tower: &Module, spec: &VisionSpec, stem: Vec<Step>) -> TowerWeights {
    // This head pools a whole picture for SigLIP's own training.
    tower.at("head").ignore();
    TowerWeights {
        pixels: PixelLayout::default(),
        stem,
        blocks: plain_blocks(&tower.at("encoder.layers"), spec, ["layer_norm1", "layer_norm2", "fc1", "fc2"]),
        projector: vec![Step::Norm(layer_norm(&tower.at("post_layernorm"), spec))],
    }
}

fn siglip(tower: &Module, spec: &VisionSpec) -> TowerWeights {
    let stem = stem(&tower.at("embeddings.patch_embedding"), &tower.at("embeddings.position_embedding"), spec);
    siglip_encoder(tower, spec, stem)
}

fn smolvlm(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (mut weights, area) = (siglip(&root.part(&["vision_model"]), spec), cell_area(spec));
    let matrix = root.part(&["connector"]).at("modality_projection.proj").matrix(spec.output, area * spec.hidden);
    weights.projector.extend([Step::Join(area), project(Linear::new(matrix))]);
    weights
}

fn gemma3(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let mut weights = siglip(&root.part(&["vision_tower.vision_model", "vision_tower"]), spec);
    let projector = root.part(&["multi_modal_projector"]);
    let norm = projector.at("mm_soft_emb_norm").rms_norm(spec.hidden, spec.blocks.norm_epsilon);
    let norm = Norm { weights: norm.weights.map(|_, weight| 1.0 + weight), ..norm };
    let matrix = projector.at("mm_input_projection_weight").matrix(spec.hidden, spec.output);
    let linear = Linear { transposed: true, ..Linear::new(matrix) };
    weights.projector.extend([Step::Mean(cell_area(spec)), Step::Norm(norm), project(linear)]);
    weights
}

fn qwen(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (tower, area) = (root.part(&["visual", "vision_tower", "language_model.visual"]), cell_area(spec));
    // A norm covers as many values as it has weights, so one of a patch's width may follow the joining too.
    let merger = |merger: Module, norm_width: usize| {
        let norm = Step::Norm(merger.at("norm").layer_norm(norm_width, MERGER_EPSILON));
        let mlp = merger_mlp(&merger, ["linear_fc1", "linear_fc2"], area * spec.hidden, spec.output);
        [Step::Join(area), norm].into_iter().chain(mlp).collect()
    };
    let stem = stem(&tower.at("patch_embed.proj"), &tower.at("pos_embed"), spec);
    let mut blocks = plain_blocks(&tower.at("blocks"), spec, ["norm1", "norm2", "linear_fc1", "linear_fc2"]);
    for (place, &block) in spec.deepstack.iter().enumerate() {
        blocks[block].deepstack = Some(merger(tower.at(&format!("deepstack_merger_list.{place}")), area * spec.hidden));
    }
    TowerWeights { pixels: PixelLayout::default(), stem, blocks, projector: merger(tower.at("merger"), spec.hidden) }
}

fn gemma4(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (tower, hidden) = (root.part(&["vision_tower"]), spec.hidden);
    let (input, table) = (tower.at("patch_embedder.input_proj"), tower.at("patch_embedder.position_embedding_table"));
    let (input, channels_last) = input.patch_linear(spec);
    let stem = vec![project(input), Step::AddPositions(table.table(spec))];
    let block = |index: usize| gemma4_block(&tower.at(&format!("encoder.layers.{index}")), spec);
    let blocks = (0..spec.blocks.count).map(block).collect();

    let mut projector = vec![Step::Mean(cell_area(spec)), Step::Map(Pointwise::Scale((hidden as f32).sqrt()))];
    if spec.standardize {
        let [shift, scale] = ["std_bias", "std_scale"].map(|name| tower.at(name).vector(hidden));
        projector.push(Step::Standardize { shift, scale });
    }
    projector.extend(gemma4_projector(root, spec));
    TowerWeights { pixels: PixelLayout { channels_last, centred: true }, stem, blocks, projector }
}

fn gemma4_block(block: &Module, spec: &VisionSpec) -> Block {
    let (hidden, sizes) = (spec.hidden, &spec.blocks);
    let norm = |name: &str, length: usize| block.at(name).rms_norm(length, sizes.norm_epsilon);
    let projection = |name: &str, outputs: usize, inputs: usize| {
        let module = block.at(name);
        let bounds = [["input_min", "input_max"], ["output_min", "output_max"]].map(|it| it.map(|it| module.at(it)));
        if !sizes.clamps {
            bounds.iter().flatten().for_each(Module::ignore);
        }
        let linear = if module.at("weight").exists() { module.clone() } else { module.at("linear") };
        let clamps = sizes.clamps.then(|| bounds.map(|pair| pair.map(|bound| bound.scalar())));
        Projection { linear: Linear::new(linear.matrix(outputs, inputs)), clamps }
    };
    let (head, queries, keys) = (sizes.head_width, sizes.heads * sizes.head_width, sizes.key_heads * sizes.head_width);
    let inputs = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
    let attention = Attention {
        norm: norm("input_layernorm", hidden),
        inputs: inputs.map(|(name, outputs)| projection(name, outputs, hidden)),
        head_norms: Some([norm("self_attn.q_norm", head), norm("self_attn.k_norm", head), bare_norm(head, spec)]),
        output: projection("self_attn.o_proj", hidden, queries),
        post_norm: Some(norm("post_attention_layernorm", hidden)),
        reach: Reach::View,
    };
    let mlp = Mlp {
        norm: norm("pre_feedforward_layernorm", hidden),
        gate: Some(projection("mlp.gate_proj", sizes.mlp_width, hidden)),
        up: projection("mlp.up_proj", sizes.mlp_width, hidden),
        down: projection("mlp.down_proj", hidden, sizes.mlp_width),
        post_norm: Some(norm("post_feedforward_layernorm", hidden)),
    };
    Block { attention, feed_forward: FeedForward::Mlp(Box::new(mlp)), deepstack: None }
}

fn gemma4_projector(root: &Module, spec: &VisionSpec) -> [Step; 2] {
    let module =
        root.part(&["embed_vision"]).any(&["embedding_projection", "multimodal_embedder.embedding_projection"]);
    [Step::Norm(bare_norm(spec.hidden, spec)), project(Linear::new(module.matrix(spec.output, spec.hidden)))]
}

fn gemma4_unified(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (embedder, hidden) = (root.part(&["vision_embedder", "embed_vision"]), spec.hidden);
    let norm = |name: &str, length: usize| Step::Norm(embedder.at(name).layer_norm(length, PYTORCH_EPSILON));
    let (dense, channels_last) = embedder.at("patch_dense").patch_linear(spec);
    let stem = vec![
        norm("patch_ln1", spec.patch_values()),
        project(Linear { bias: Some(embedder.at("patch_dense.bias").vector(hidden)), ..dense }),
        norm("patch_ln2", hidden),
        Step::AddPositions(embedder.at("pos_embedding").table(spec)),
        norm("pos_norm", hidden),
    ];
    let pixels = PixelLayout { channels_last, centred: false };
    TowerWeights { pixels, stem, blocks: Vec::new(), projector: gemma4_projector(root, spec).into() }
}

fn kimi_vl(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (tower, merger, area) = (root.part(&["vision_tower"]), root.part(&["multi_modal_projector"]), cell_area(spec));
    let stem = stem(&tower.at("patch_embed.proj"), &tower.at("patch_embed.pos_emb"), spec);
    let blocks = plain_blocks(&tower.any(&["encoder.blocks", "blocks"]), spec, ["norm0", "norm1", "fc0", "fc1"]);
    let mut projector = vec![
        Step::Norm(layer_norm(&tower.any(&["encoder.final_layernorm", "final_layernorm"]), spec)),
        Step::Norm(merger.at("pre_norm").layer_norm(spec.hidden, PYTORCH_EPSILON)),
        Step::Join(area),
    ];
    projector.extend(merger_mlp(&merger, ["linear_1", "linear_2"], area * spec.hidden, spec.output));
    TowerWeights { pixels: PixelLayout::default(), stem, blocks, projector }
}

fn minicpm(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (mut weights, hidden) = (siglip(&root.part(&["vision_tower", "vpm"]), spec), spec.hidden);
    let inner = root.part(&["vision_tower.vit_merger", "vit_merger"]);
    let mut areas = spec.merges.iter().map(|side| side * side);
    match spec.merges_after {
        None => inner.ignore(),
        Some(block) => {
            let count = areas.next().expect("the spec lists this merge");
            let width = count * spec.blocks.mlp_width;
            let attention = plain_attention(&inner, spec, "layer_norm1", Reach::Run(count));
            let steps = vec![
                Step::Join(count),
                Step::Norm(inner.at("pre_norm").layer_norm(count * hidden, spec.blocks.norm_epsilon)),
                project(inner.at("linear_1").affine(width, count * hidden)),
                Step::Map(Pointwise::Gelu),
                project(inner.at("linear_2").affine(hidden, width)),
            ];
            let feed_forward = FeedForward::Merge { count, steps };
            weights.blocks.insert(block + 1, Block { attention, feed_forward, deepstack: None });
        }
    }
    let last = areas.len() - 1;
    for (index, area) in areas.enumerate() {
        let merger = root.part(&["merger"]).at(&format!("mlp.{index}"));
        let norm = merger.at("pre_norm").layer_norm(area * hidden, MERGER_EPSILON);
        weights.projector.extend([Step::Join(area), Step::Norm(norm)]);
        let outputs = if index == last { spec.output } else { hidden };
        weights.projector.extend(merger_mlp(&merger, ["linear_1", "linear_2"], area * hidden, outputs));
    }
    weights
}

fn youtu_vl(root: &Module, spec: &VisionSpec) -> TowerWeights {
    let (tower, area) = (root.part(&["siglip2.vision_model", "siglip2", "vision_tower"]), cell_area(spec));
    // RoPE has taken the place of SigLIP's table.
    tower.at("embeddings.position_embedding").ignore();
    let stem = vec![project(tower.at("embeddings.patch_embedding").affine(spec.hidden, spec.patch_values()))];
    let mut weights = siglip_encoder(&tower, spec, stem);
    weights.pixels.channels_last = true;
    let merger = root.part(&["merger", "vision_tower.merger"]);
    weights.projector.extend([Step::Norm(merger.at("ln_q").rms_norm(spec.hidden, MERGER_EPSILON)), Step::Join(area)]);
    weights.projector.extend(merger_mlp(&merger, ["mlp.0", "mlp.2"], area * spec.hidden, spec.output));
    weights
}
