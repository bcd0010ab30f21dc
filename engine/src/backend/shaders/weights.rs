//! Weights as kernels see them: buffers over the mapped files, and tables of where each matrix lies in those.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::fast::RandomState;

use super::Gpu;
use super::abi::Field;
use super::arguments::{MatrixLayout, split};
use super::dequantizers::{Dequantizer, codebook, layout};
use super::driver::Driver;
use super::launch::Binding;
use super::memory::Memory;
use super::slab::Piece;
use crate::backend::{Error, Result};
use crate::weights::{Bytes, Linear, Vector};

/// A map with a fast hasher, because these maps are searched several times for each layer and token.
type HashMap<K, V> = std::collections::HashMap<K, V, RandomState>;

/// Matrices of one shape, of which a launch can pick any: one projection, a layer's heads, or its experts.
pub struct Group<D: Driver> {
    pub count: usize,
    pub first: Linear,
    /// The group has several stacks if its matrices differ in format, lie in several files, or have reordered columns.
    pub stacks: Vec<Stack<D>>,
    /// The biases of all the linears, one after another.
    pub added: Memory<D>,
    /// The planes that are copied to the slab before each use of the group.
    streamed: Vec<Piece>,
}

/// The matrices of a group that share a dequantizer and buffers, so that one launch can read them all.
pub struct Stack<D: Driver> {
    pub dequantizer: Dequantizer,
    /// A [`MatrixLayout`] for each matrix of the group.
    pub table: Memory<D>,
    /// The host's copy of the table.
    pub layouts: Vec<MatrixLayout>,
    /// Why a driver's own kernels cannot read these layouts, if they cannot. It is worked out on first use.
    pub obstacle: std::sync::OnceLock<Option<&'static str>>,
    pub planes: [Memory<D>; 3],
    pub codebook: Memory<D>,
}

impl<D: Driver> Group<D> {
    /// The arguments that the shaders' `MATRICES` macro declares.
    pub fn bind<'a>(&'a self, stack: &'a Stack<D>) -> [Binding<'a, D::Buffer>; 6] {
        let Stack { table, planes: [codes, scales, biases], codebook, .. } = stack;
        [table, codes, scales, biases, codebook, &self.added].map(Memory::bind)
    }
}

/// A key for a linear: the addresses of its codes and its bias, its row count, and whether it is transposed.
type Identity = (usize, usize, usize, bool);

fn identity(linear: &Linear) -> Identity {
    let bias = linear.bias.as_ref().map_or(0, |bias| bias.values().as_ptr().addr());
    (linear.matrix.planes()[0].as_ptr().addr(), bias, linear.matrix.rows(), linear.transposed)
}

/// Whether two linears with the same key are the same matrix. The same codes with other scales or groups are not.
fn is_stored_alike(a: &Linear, b: &Linear) -> bool {
    let facts = |Linear { matrix, .. }: &Linear| {
        (matrix.format(), matrix.columns(), matrix.skipped_rows(), matrix.planes().each_ref().map(|it| it.as_ptr()))
    };
    facts(a) == facts(b)
}

/// The weights that the device can read, keyed by their host addresses. Each entry keeps the host's copy alive, so that
/// its address cannot be reused.
pub struct Resident<D: Driver> {
    /// Ranges of mapped files by their address and length, each with its buffer and its offset there.
    regions: BTreeMap<(usize, usize), (Bytes, Memory<D>, usize)>,
    /// Groups by their first linear and their count.
    groups: HashMap<(Identity, usize), Arc<Group<D>>>,
    vectors: HashMap<usize, (Vector, Memory<D>)>,
    codebooks: HashMap<Dequantizer, Memory<D>>,
}

impl<D: Driver> Default for Resident<D> {
    fn default() -> Self {
        Self {
            regions: BTreeMap::new(),
            groups: HashMap::default(),
            vectors: HashMap::default(),
            codebooks: HashMap::default(),
        }
    }
}

/// Covers the `planes` of one file with ranges that start on a page, so that each plane is whole in one of them.
///
/// Metal keeps all of a buffer in memory while it is in use. So only planes that touch are joined, and what lies
/// between others stays on disk.
pub fn regions(mut planes: Vec<Range<usize>>, page: usize, largest: usize) -> Vec<Range<usize>> {
    planes.sort_by_key(|plane| plane.start);
    let mut regions: Vec<Range<usize>> = Vec::new();
    for Range { start, end } in planes {
        let start = start / page * page;
        match regions.last_mut() {
            Some(last) if start <= last.end && end.next_multiple_of(page) - last.start <= largest => {
                last.end = last.end.max(end);
            }
            _ => regions.push(start..end),
        }
    }
    regions
}

impl<D: Driver> Gpu<D> {
    /// Lets kernels read these weights where they are mapped.
    pub(super) fn wrap(&self, linears: &[&Linear]) -> Result<()> {
        let mut files: HashMap<usize, (Bytes, Vec<Range<usize>>)> = HashMap::default();
        let planes = linears.iter().flat_map(|linear| linear.matrix.planes());
        for plane in planes.filter(|plane| !plane.is_empty() && !self.is_streamed(plane)) {
            let (file, range) = plane.in_file();
            files.entry(file.as_ptr().addr()).or_insert((file, Vec::new())).1.push(range);
        }
        let (page, largest) = (self.driver.info().page, self.driver.info().largest_buffer);
        for (file, planes) in files.into_values() {
            for range in regions(planes, page, largest) {
                let bytes = range.len();
                if bytes.next_multiple_of(page) > largest {
                    return Err(Error::failed(format!(
                        "a matrix takes {bytes} bytes, and the GPU's largest buffer {largest}"
                    )));
                }
                let pages = file.part(range).expect("a region ends where a plane does");
                let memory = Memory { buffer: Arc::new(self.driver.wrap(&pages)?), bytes };
                self.add_region(pages, memory, 0);
            }
        }
        Ok(())
    }

    pub fn add_region(&self, pages: Bytes, memory: Memory<D>, offset: usize) {
        self.resident.borrow_mut().regions.insert((pages.as_ptr().addr(), pages.len()), (pages, memory, offset));
    }

    pub(super) fn weight_buffers(&self) -> Vec<Memory<D>> {
        let mut buffers: Vec<_> =
            self.resident.borrow().regions.values().map(|(_, memory, _)| memory.clone()).collect();
        buffers.dedup_by(|a, b| a.is(b));
        buffers
    }

    /// The buffer that holds `plane`, and its offset there. A plane that was never wrapped, such as a probe's, is
    /// copied to the device.
    pub fn locate(&self, plane: &Bytes) -> Result<(Memory<D>, usize)> {
        if plane.is_empty() {
            return Ok((self.placeholder.clone(), 0));
        }
        if let Some(place) = self.slab.borrow().locate(plane) {
            return Ok(place);
        }
        let start = plane.as_ptr().addr();
        let earlier = ..=(start, usize::MAX);
        for (&(first, length), (_, memory, offset)) in self.resident.borrow().regions.range(earlier).rev() {
            if start + plane.len() <= first + length {
                return Ok((memory.clone(), offset + start - first));
            }
        }
        let copy = self.filled(plane)?;
        self.add_region(plane.clone(), copy.clone(), 0);
        Ok((copy, 0))
    }

    /// The vector's copy on the device, or a placeholder buffer if there is no vector.
    pub fn vector(&self, vector: Option<&Vector>) -> Result<Memory<D>> {
        let Some(vector) = vector else { return Ok(self.placeholder.clone()) };
        let (key, mut resident) = (vector.values().as_ptr().addr(), self.resident.borrow_mut());
        if let Some((_, memory)) = resident.vectors.get(&key) {
            return Ok(memory.clone());
        }
        let memory = self.filled(vector.values())?;
        resident.vectors.insert(key, (vector.clone(), memory.clone()));
        Ok(memory)
    }

    /// The group of these linears, ready for launches. If they are streamed, that lasts until a group of another layer
    /// is asked for, and a layer's experts also need [`Self::stage_chosen`].
    pub fn group<'a>(&self, linears: impl ExactSizeIterator<Item = &'a Linear>) -> Result<Arc<Group<D>>> {
        let group = self.cached_group(linears)?;
        self.stage(&group.streamed)?;
        Ok(group)
    }

    fn cached_group<'a>(&self, linears: impl ExactSizeIterator<Item = &'a Linear>) -> Result<Arc<Group<D>>> {
        let mut linears = linears.peekable();
        let count = linears.len();
        let first = *linears.peek().expect("a group has a matrix");
        let key = (identity(first), count);
        if let Some(group) = self.resident.borrow().groups.get(&key).filter(|it| is_stored_alike(&it.first, first)) {
            return Ok(group.clone());
        }
        let group = Arc::new(self.new_group(&linears.collect::<Vec<_>>())?);
        self.resident.borrow_mut().groups.insert(key, group.clone());
        Ok(group)
    }

    fn new_group(&self, linears: &[&Linear]) -> Result<Group<D>> {
        let (mut stacks, mut added) = (Vec::new(), Vec::<f32>::new());
        for (index, Linear { matrix, bias, .. }) in linears.iter().enumerate() {
            let dequantizer = Dequantizer::of(matrix).ok_or_else(|| {
                Error::failed(format!(
                    "no shader reads the scales of {} with {} columns",
                    matrix.format(),
                    matrix.columns()
                ))
            })?;
            let [codes, scales, biases] = matrix.planes().each_ref().map(|plane| self.locate(plane));
            let located = [codes?, scales?, biases?];

            let mut stored = MatrixLayout { has_bias: bias.is_some(), bias_start: added.len(), ..layout(matrix) };
            [stored.codes_low, stored.codes_high] = split(located[0].1);
            [stored.scales_low, stored.scales_high] = split(located[1].1);
            [stored.biases_low, stored.biases_high] = split(located[2].1);
            added.extend(bias.iter().flat_map(Vector::values));

            let planes = located.map(|(memory, _)| memory);
            let codebook = match matrix.positions() {
                Some(positions) => self.filled(positions)?,
                None => self.codebook(dequantizer, codebook(matrix.format()))?,
            };
            let fits = |it: &Stack<D>| {
                let same_planes = it.planes.iter().zip(&planes).all(|(a, b)| a.is(b));
                it.dequantizer == dequantizer && same_planes && it.codebook.is(&codebook)
            };
            let place = stacks.iter().position(|(stack, _)| fits(stack)).unwrap_or(stacks.len());
            if place == stacks.len() {
                let table = self.placeholder.clone();
                stacks.push((
                    Stack {
                        dequantizer,
                        table,
                        layouts: Vec::new(),
                        obstacle: std::sync::OnceLock::new(),
                        planes,
                        codebook,
                    },
                    vec![MatrixLayout::default(); linears.len()],
                ));
            }
            stacks[place].1[index] = stored;
        }
        let with_table = |(stack, table): (Stack<D>, Vec<MatrixLayout>)| {
            let words = table.iter().map(MatrixLayout::words).collect::<Result<Vec<_>>>()?;
            Ok(Stack { table: self.filled(&words.concat())?, layouts: table, ..stack })
        };
        Ok(Group {
            count: linears.len(),
            first: linears[0].clone(),
            stacks: stacks.into_iter().map(with_table).collect::<Result<_>>()?,
            added: if added.is_empty() { self.placeholder.clone() } else { self.filled(&added)? },
            streamed: self.slab.borrow().pieces_of_group(linears),
        })
    }

    fn codebook(&self, dequantizer: Dequantizer, entries: &[u8]) -> Result<Memory<D>> {
        let codebooks = &mut self.resident.borrow_mut().codebooks;
        if let Some(known) = codebooks.get(&dequantizer) {
            return Ok(known.clone());
        }
        Ok(codebooks.entry(dequantizer).insert_entry(self.filled(entries)?).get().clone())
    }
}
