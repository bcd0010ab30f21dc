//! On the CPU, a token's result has the same bits for every width of step and every number of threads.

use super::attention::refilled;
use super::products::project;
use super::*;

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn every_format_gives_the_same_product_in_any_step() {
    const TOKENS: usize = 35;
    let mut rng = Rng::with_seed(13);
    for set in tested_sets() {
        let cpus = [1, 3].map(|threads| Cpu::new(set, threads).unwrap());
        for format in all_formats() {
            // The longer rows have more than one section, and end inside a span.
            for (outputs, inputs, transposed) in [(21, 2400, false), (70, 90, false), (300, 20, true)] {
                let matrix = random_matrix(&mut rng, format, outputs, fitting(format, inputs), None);
                let linear = Linear { transposed, ..Linear::new(matrix) };
                let x = random(&mut rng, TOKENS * linear.inputs());
                let whole = bits(&project(&cpus[0], &x, &linear));
                let mut start = 0;
                for (index, tokens) in [1, 2, 3, 5, 8, 16].into_iter().enumerate() {
                    let step =
                        project(&cpus[index % 2], &x[start * linear.inputs()..][..tokens * linear.inputs()], &linear);
                    let expected = &whole[start * linear.outputs()..][..step.len()];
                    assert!(bits(&step) == expected, "{format} of {inputs} on {}, {tokens} tokens", set.name());
                    start += tokens;
                }
            }
        }
    }
}

#[test]
fn attention_gives_the_same_values_in_any_step() {
    const TOKENS: usize = 70;
    let mut rng = Rng::with_seed(14);
    // The positions reach over the edge of a part, and the last ones into the parts that are longer.
    for (trial, position) in [0, 230, 730, 1000, 4580].into_iter().cycle().take(10).enumerate() {
        let (latent, sparse, length) = (trial % 4 == 3, trial % 3 == 2, position + TOKENS);
        let values = if latent { Values::KeyPrefix(9) } else { Values::Own(17) };
        let shape = CacheShape { heads: if latent { 1 } else { 2 }, key_width: 11, values };
        let heads = 6;
        let keys = random(&mut rng, length * shape.heads * shape.key_width);
        let values = random(&mut rng, length * shape.heads * shape.stored_value_width());
        let (queries, scores) = (random(&mut rng, TOKENS * heads * shape.key_width), random(&mut rng, length));
        let (window, sinks) = ([None, Some(300)][trial / 5].filter(|_| !sparse), random_vector(&mut rng, heads));
        let attend = |cpu: &Cpu, cache: &_, tokens: Range<usize>| {
            let (position, width) = (position + tokens.start, heads * shape.key_width);
            let selection = Selection::best((position..position + tokens.len()).map(|last| &scores[..=last]), 9);
            let (sinks, selection) = (trial.is_multiple_of(2).then_some(&sinks), sparse.then_some(&selection));
            let how = Attend {
                position,
                block: 1,
                two_way_end: 0,
                scale: 2.0,
                soft_cap: (trial % 2 == 1).then_some(3.0),
                window,
                sinks,
                selection,
            };
            let queries = cpu.upload(&queries[tokens.start * width..tokens.end * width], width).unwrap();
            bits(&cpu.download(&cpu.attend(&queries, cache, &how).unwrap()).unwrap())
        };
        for set in tested_sets() {
            let cpus = [1, 5].map(|threads| Cpu::new(set, threads).unwrap());
            let cache = refilled(&cpus[0], shape, &keys, &values);
            let whole = attend(&cpus[0], &cache, 0..TOKENS);
            let width = whole.len() / TOKENS;
            for (index, tokens) in [0..1, 23..26, 20..28, 25..26, 26..27, 5..45, 69..70].into_iter().enumerate() {
                let (found, expected) = (
                    attend(&cpus[index % 2], &cache, tokens.clone()),
                    &whole[tokens.start * width..tokens.end * width],
                );
                assert!(found == expected, "trial {trial} on {}, tokens {tokens:?}", set.name());
            }
        }
    }
}

#[test]
fn the_soft_cap_gives_the_same_value_in_any_place() {
    for set in tested_sets() {
        let cpu = Cpu::new(set, 1).unwrap();
        for value in random(&mut Rng::with_seed(15), 50) {
            let mut x = cpu.upload(&[40.0 * value; 9], 9).unwrap();
            cpu.map(&mut x, Pointwise::SoftCap(30.0)).unwrap();
            let capped = bits(&cpu.download(&x).unwrap());
            assert_eq!(capped[0], capped[8]);
        }
    }
}
