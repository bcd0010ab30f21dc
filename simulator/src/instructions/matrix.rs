//! Tensor-core instructions.
//!
//! A register holds a matrix of 8 rows of 16 bytes: lane `l` has word `l % 4` of row `l / 4`. A's registers are its
//! upper and lower 8 rows for the first 16 bytes of k, then for the next. B's are the same for its 8 columns.
//! In C, lane `l` has columns `2 * (l % 4)` and the next, of row `l / 4` and then of the row 8 below.

use super::float::{pack, unpack};
use super::{Compute, Opcode, Type};
use crate::machine::registers::{ALL, LANES, Lanes, Operand, Registers, each};

/// Transposes an 8 by 8 matrix of 16-bit elements.
pub fn transposed(fragment: Lanes<u32>) -> Lanes<u32> {
    let element = |row: usize, column: usize| fragment[4 * row + column / 2] >> (16 * (column % 2)) & 0xFFFF;
    each(|lane| element(2 * (lane % 4), lane / 4) | element(2 * (lane % 4) + 1, lane / 4) << 16)
}

pub fn movmatrix(opcode: &mut Opcode) -> Option<Compute> {
    (opcode.take("m8n8") && opcode.take("trans")).then_some(())?;
    Some(Box::new(|registers, operands, mask| registers.set(operands[0], mask, transposed(registers.get(operands[1])))))
}

pub fn mma(opcode: &mut Opcode, operands: usize) -> Option<Compute> {
    let &[output, a_type, b_type, sum_type] = &opcode.types[..] else { return None };
    (opcode.take("row") && opcode.take("col") && output == sum_type).then_some(())?;
    let (rows, depth) = match opcode.one_of(&["m8n8k16", "m16n8k8", "m16n8k16", "m16n8k32"])? {
        "m8n8k16" => (1, 16),
        "m16n8k8" => (2, 8),
        "m16n8k16" => (2, 16),
        _ => (2, 32),
    };
    // The registers of B, and of C and D.
    let (steps, sums) = (depth * a_type.bytes() as usize / 16, rows * output.bytes() as usize / 2);
    (matches!(steps, 1 | 2) && operands == 2 * sums + (rows + 1) * steps).then_some(())?;
    let multiply = match (output, a_type, b_type) {
        (Type::F32 | Type::F16, Type::F16, Type::F16) | (Type::F32, Type::Bf16, Type::Bf16) if rows == 2 => floats,
        (Type::Signed(32), Type::Signed(8) | Type::Unsigned(8), Type::Signed(8) | Type::Unsigned(8)) => integers,
        _ => return None,
    };
    Some(Box::new(move |registers, operands, _| {
        let (d, inputs) = operands.split_at(sums);
        let (a, inputs) = inputs.split_at(rows * steps);
        let (b, c) = inputs.split_at(steps);
        multiply(registers, [d, a, b, c], [output, a_type, b_type]);
    }))
}

fn floats(registers: &mut Registers, [d, a, b, c]: [&[Operand]; 4], [output, input, _]: [Type; 3]) {
    // Each is indexed by the lower or upper 8 rows, then by the even or odd column, then by lane.
    let mut sums = [[[0.0; LANES]; 2]; 2];
    for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
        *sum = unpack(output, &registers.get(c[index * c.len() / 4]), index % 2);
    }
    for (step, &b) in b.iter().enumerate() {
        for half in 0..2 {
            let b = unpack(input, &registers.get(b), half);
            let a = [0, 1].map(|rows| unpack(input, &registers.get(a[2 * step + rows]), half));
            for word in 0..4 {
                let columns = [0, 1].map(|odd| each(|lane| b[4 * (2 * (lane % 4) + odd) + word]));
                for (sums, a) in sums.iter_mut().zip(&a) {
                    let rows = each(|lane| a[lane / 4 * 4 + word]);
                    for (sum, columns) in sums.iter_mut().zip(&columns) {
                        *sum = each(|lane| rows[lane].mul_add(columns[lane], sum[lane]));
                    }
                }
            }
        }
    }
    for (rows, [even, odd]) in sums.iter().enumerate() {
        let (even, odd) = (pack(output, even), pack(output, odd));
        if output == Type::F16 {
            registers.set(d[rows], ALL, each(|lane| odd[lane] << 16 | even[lane]));
        } else {
            registers.set(d[2 * rows], ALL, even);
            registers.set(d[2 * rows + 1], ALL, odd);
        }
    }
}

fn integers(registers: &mut Registers, [d, a, b, c]: [&[Operand]; 4], [_, a_type, b_type]: [Type; 3]) {
    let matrix = |operand, of: Type| {
        let bytes =
            registers.get::<u32>(operand).map(|word| word.to_le_bytes().map(|byte| of.integer(byte.into()) as i16));
        std::array::from_fn::<[i16; 16], 8, _>(|row| std::array::from_fn(|k| bytes[4 * row + k / 4][k % 4]))
    };
    let mut sums = [[0; LANES]; 4];
    c.iter().zip(&mut sums).for_each(|(&c, sum)| *sum = registers.get::<i32>(c));
    for (a, &b) in a.chunks(a.len() / b.len()).zip(b) {
        let b = matrix(b, b_type);
        for (&a, sums) in a.iter().zip(sums.chunks_mut(2)) {
            let a = matrix(a, a_type);
            for (odd, sum) in sums.iter_mut().enumerate() {
                let dot =
                    |a: &[i16; 16], b: &[i16; 16]| a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
                *sum = each(|lane| sum[lane].wrapping_add(dot(&a[lane / 4], &b[2 * (lane % 4) + odd])));
            }
        }
    }
    d.iter().zip(sums).for_each(|(&d, sum)| registers.set(d, ALL, sum));
}
