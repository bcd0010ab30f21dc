//! A warp's registers. A row holds 32 bits for each lane, and a 64-bit register is two rows.

use std::hint::black_box;

pub const LANES: usize = 32;
/// One bit for each lane.
pub type Mask = u32;
pub const ALL: Mask = !0;
pub type Lanes<T> = [T; LANES];

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Row(pub Lanes<u32>);

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub row: u32,
    pub wide: bool,
    pub constant: bool,
}

pub struct Registers<'a> {
    pub rows: &'a mut [Row],
    pub constants: &'a [Row],
}

/// What a lane can hold. Signed values are extended to the width of the register that receives them.
pub trait Value: Copy + Default + 'static {
    fn from_raw(bits: u64) -> Self;
    fn raw(self) -> u64;
}

macro_rules! values {
    ($($($name:ty),+: $from:expr, $to:expr;)+) => {$($(
        impl Value for $name {
            #[inline(always)]
            fn from_raw(bits: u64) -> Self {
                $from(bits)
            }
            #[inline(always)]
            fn raw(self) -> u64 {
                $to(self)
            }
        }
    )+)+};
}
values! {
    u8, i8, u16, i16, u32, i32, u64, i64: |bits| bits as Self, |value| value as u64;
    bool: |bits| bits as u32 != 0, u64::from;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

#[inline(always)]
pub fn each<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> Lanes<T> {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// Each lane's bit. Loops vectorize over this table, and not over shifts by the lane's number.
static BITS: Lanes<Mask> = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

#[inline(always)]
pub fn mask_where(test: impl Fn(usize) -> bool) -> Mask {
    let bits = black_box(&BITS);
    (0..LANES).fold(0, |mask, lane| mask | bits[lane] & u32::from(test(lane)).wrapping_neg())
}

/// `chosen` in the lanes of the mask, and `others` elsewhere.
#[inline(always)]
pub fn blend<T: Value>(mask: Mask, chosen: &Lanes<T>, others: &Lanes<T>) -> Lanes<T> {
    let bits = black_box(&BITS);
    each(|lane| {
        let (chosen, other) = (chosen[lane], others[lane]);
        if mask & bits[lane] == 0 { other } else { chosen }
    })
}

#[inline(always)]
pub fn has(mask: Mask, lane: usize) -> bool {
    mask >> lane & 1 != 0
}

pub fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % LANES
}

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

impl Registers<'_> {
    #[inline(always)]
    pub fn get<T: Value>(&self, operand: Operand) -> Lanes<T> {
        let rows = if operand.constant { self.constants } else { &*self.rows };
        let low = &rows[operand.row as usize].0;
        if size_of::<T>() == 8 && operand.wide {
            let high = &rows[operand.row as usize + 1].0;
            each(|lane| T::from_raw(u64::from(high[lane]) << 32 | u64::from(low[lane])))
        } else {
            each(|lane| T::from_raw(low[lane].into()))
        }
    }

    #[inline(always)]
    pub fn set<T: Value>(&mut self, operand: Operand, mask: Mask, values: Lanes<T>) {
        self.set_row(operand.row, mask, each(|lane| values[lane].raw() as u32));
        if operand.wide {
            self.set_row(operand.row + 1, mask, each(|lane| (values[lane].raw() >> 32) as u32));
        }
    }

    #[inline(always)]
    fn set_row(&mut self, row: u32, mask: Mask, values: Lanes<u32>) {
        let row = &mut self.rows[row as usize].0;
        *row = if mask == ALL { values } else { blend(mask, &values, row) };
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn holds(&self, predicate: Operand) -> Mask {
        let values = self.get::<u32>(predicate);
        mask_where(|lane| values[lane] != 0)
    }
}
