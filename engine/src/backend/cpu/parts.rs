//! The parts into which attention cuts the KV cache. They start at fixed positions, so that a query's sums do not depend
//! on its step or on the number of threads. Later parts are longer, so that even a long context has few.

use std::ops::Range;

/// The number of tiles in the shortest parts.
const SHORTEST: usize = 4;
/// After twice this many parts, the length of a part doubles with every this many.
const IN_A_DOUBLING: usize = 8;

fn part_of(tile: usize) -> usize {
    let units = tile / SHORTEST;
    let doublings = (units / IN_A_DOUBLING).max(1).ilog2() as usize;
    IN_A_DOUBLING * doublings + (units >> doublings)
}

fn first_tile(part: usize) -> usize {
    let doublings = (part / IN_A_DOUBLING).saturating_sub(1);
    SHORTEST * ((part - IN_A_DOUBLING * doublings) << doublings)
}

/// The parts that hold any of `tiles`, of which there is at least one.
pub fn covering(tiles: Range<usize>) -> Range<usize> {
    part_of(tiles.start)..part_of(tiles.end - 1) + 1
}

pub fn tiles(part: usize) -> Range<usize> {
    first_tile(part)..first_tile(part + 1)
}

#[test]
fn each_tile_is_in_the_part_that_covers_it() {
    assert!((0..20_000).all(|tile| tiles(covering(tile..tile + 1).start).contains(&tile)));
    assert_eq!([1, 64, 128, 2048].map(|end| covering(0..end).len()), [1, 16, 24, 56]);
}
