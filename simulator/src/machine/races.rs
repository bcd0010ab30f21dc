//! Finds races in shared memory, by remembering who last touched each cell and who has met whom since.

use super::registers::{ALL, LANES, Lanes, Mask, first, has, lanes, mask_where};

#[derive(Clone, Copy, PartialEq)]
pub enum Touch {
    Read,
    /// A store or an asynchronous copy that changes the bytes.
    Write,
    /// A store of what is there already.
    Rewrite,
    Atomic,
}

/// Threads that touched a cell since the last barrier, and when the last of them did.
#[derive(Clone, Copy, Default)]
struct Visitors {
    time: u32,
    warps: Mask,
    lanes: Mask,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    readers: Visitors,
    writers: Visitors,
    atomic: bool,
    in_flight: bool,
}

/// When each two of 32 parties (a block's warps, or a warp's lanes) last met.
#[derive(Clone, Default)]
struct Meetings {
    all: u32,
    some: u32,
    pairs: Lanes<Lanes<u32>>,
}

impl Meetings {
    fn record(&mut self, parties: Mask, time: u32) {
        if parties == ALL {
            self.all = time;
        } else {
            self.some = time;
            lanes(parties).for_each(|one| lanes(parties).for_each(|other| self.pairs[one][other] = time));
        }
    }

    /// Those of `others` whom `party` has not met since `time`.
    #[inline(always)]
    fn strangers(&self, party: usize, others: Mask, time: u32) -> Mask {
        let others = if self.all > time { 0 } else { others & !(1 << party) };
        if self.some <= time { others } else { others & mask_where(|other| self.pairs[party][other] <= time) }
    }
}

#[derive(Default)]
pub struct Races {
    cells: Vec<Cell>,
    /// A cell is as large as the kernel's smallest store, so no store covers only a part of one.
    cell_bits: u32,
    now: u32,
    warps: Meetings,
    lanes: Vec<Meetings>,
}

impl Races {
    /// Time only moves on, so what earlier blocks left needs no clearing.
    pub fn start_block(&mut self, bytes: usize, smallest_store: u32) {
        if self.now > u32::MAX / 2 {
            *self = Self::default();
        }
        self.cell_bits = smallest_store.ilog2();
        self.cells.resize(self.cells.len().max((bytes >> self.cell_bits) + 1), Cell::default());
        self.lanes.resize_with(LANES, Meetings::default);
        self.warps_meet(ALL);
    }

    pub fn warps_meet(&mut self, warps: Mask) {
        self.now += 1;
        self.warps.record(warps, self.now);
        if warps != ALL {
            lanes(warps).for_each(|warp| self.lanes[warp].all = self.now);
        }
    }

    pub fn lanes_meet(&mut self, warp: usize, lanes: Mask) {
        self.now += 1;
        self.lanes[warp].record(lanes, self.now);
    }

    fn cells_of(&self, offset: usize, size: usize) -> std::ops::Range<usize> {
        offset >> self.cell_bits..((offset + size - 1) >> self.cell_bits) + 1
    }

    #[inline(always)]
    pub fn touch(&mut self, touch: Touch, warp: usize, lane: usize, offset: usize, size: usize) -> Result<(), String> {
        let (cells, now, barrier) = (self.cells_of(offset, size), self.now, self.warps.all);
        let (warps, lanes) = (&self.warps, &self.lanes[warp]);
        let alone = Visitors { time: now, warps: 1 << warp, lanes: 1 << lane };
        let check = |earlier: Visitors, verb: &str| {
            if earlier.time < barrier { Ok(()) } else { ordered(warps, lanes, warp, lane, earlier, verb) }
        };
        // A visit stands for all those that are ordered before it.
        let join = |earlier: Visitors| Visitors {
            time: now,
            warps: alone.warps | warps.strangers(warp, earlier.warps, earlier.time),
            lanes: alone.lanes
                | if earlier.time >= barrier && has(earlier.warps, warp) {
                    lanes.strangers(lane, earlier.lanes, earlier.time)
                } else {
                    0
                },
        };
        for cell in &mut self.cells[cells] {
            if cell.in_flight && touch != Touch::Rewrite {
                return Err("shared memory is used while a cp.async to it has not been waited for".into());
            }
            let writers = cell.writers;
            match touch {
                Touch::Read => {
                    // Threads that all stored one value may each read it back.
                    if writers.time >= barrier
                        && (cell.atomic || !has(writers.warps, warp) || !has(writers.lanes, lane))
                    {
                        check(writers, "wrote")?;
                    }
                    cell.readers = join(cell.readers);
                }
                Touch::Rewrite if check(writers, "wrote").is_ok() => {}
                Touch::Rewrite => cell.writers = join(writers),
                Touch::Atomic if cell.atomic => {
                    check(cell.readers, "read")?;
                    cell.writers = join(writers);
                }
                Touch::Write | Touch::Atomic => {
                    check(writers, "wrote")?;
                    check(cell.readers, "read")?;
                    *cell = Cell { writers: alone, atomic: touch == Touch::Atomic, ..Cell::default() };
                }
            }
        }
        Ok(())
    }

    pub fn start_copy(&mut self, offset: usize, size: usize) {
        let cells = self.cells_of(offset, size);
        self.cells[cells].iter_mut().for_each(|cell| cell.in_flight = true);
    }

    /// An asynchronous copy counts as a store made by its thread at the wait.
    pub fn finish_copy(&mut self, warp: usize, lane: usize, offset: usize, size: usize) {
        let (cells, writers) =
            (self.cells_of(offset, size), Visitors { time: self.now, warps: 1 << warp, lanes: 1 << lane });
        self.cells[cells].fill(Cell { writers, ..Cell::default() });
    }
}

fn ordered(
    warps: &Meetings,
    lanes: &Meetings,
    warp: usize,
    lane: usize,
    earlier: Visitors,
    verb: &str,
) -> Result<(), String> {
    let other_warps = warps.strangers(warp, earlier.warps, earlier.time);
    let other_lanes = if has(earlier.warps, warp) { lanes.strangers(lane, earlier.lanes, earlier.time) } else { 0 };
    let (who, barrier) = match (other_warps, other_lanes) {
        (0, 0) => return Ok(()),
        (0, _) => (format!("lane {} of this warp", first(other_lanes)), "bar.warp.sync"),
        _ => (format!("warp {}", first(other_warps)), "bar.sync"),
    };
    Err(format!("race in shared memory: {who} {verb} these bytes, with no {barrier} since"))
}
