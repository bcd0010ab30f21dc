//! A checkpoint of zeros at a real model's size, for tests that plan a model and never run it.
//!
//! Its tensors are those that the loader asks for, so no test lists them. They take no memory until they are read.

use std::cell::RefCell;
use std::collections::BTreeMap;

use memmap2::MmapOptions;
use serde_json::{Map, Value};

use super::{Checkpoint, Container, Kind, Tensor, Tensors};
use crate::weights::{Bytes, FloatType};

/// The alignment of a tensor in a GGUF.
const ALIGNMENT: usize = 32;

/// The shape of each tensor that was asked for, and whether it holds matrices.
type Wanted = BTreeMap<String, (Vec<usize>, bool)>;

thread_local! {
    static WANTED: RefCell<Option<Wanted>> = const { RefCell::new(None) };
}

/// Notes a tensor that the loader wants, if a blank checkpoint is being made.
pub(super) fn note(name: &str, shape: &[usize], is_matrix: bool) {
    WANTED.with_borrow_mut(|wanted| wanted.as_mut().map(|it| it.insert(name.into(), (shape.into(), is_matrix))));
}

impl Checkpoint {
    /// Has every tensor that `load` asks for. `markers` name tensors that make the loader look for an optional part or
    /// layout. `kind_of` chooses a matrix's type from its name and its number of columns.
    pub fn blank(
        config: &Map<String, Value>,
        markers: &[String],
        kind_of: impl Fn(&str, usize) -> Kind,
        load: impl Fn(&Self),
    ) -> Self {
        let with = |tensors| Self {
            path: "blank".into(),
            container: Container::Folder { config: config.clone(), sidecar: None, colibri_formats: BTreeMap::new() },
            tensors,
            files: Default::default(),
            processor: None,
            findings: Vec::new(),
        };
        let mut wanted = Wanted::new();
        // The loader looks for a head and a tower only once the decoder is whole, so it takes several rounds.
        loop {
            let marked = markers.iter().map(|name| (name.clone(), (vec![1], false))).chain(wanted.clone());
            WANTED.set(Some(wanted.clone()));
            load(&with(zeros(&marked.collect(), &kind_of)));
            let known = std::mem::replace(&mut wanted, WANTED.take().expect("it was just set"));
            if known == wanted {
                return with(zeros(&wanted, &kind_of));
            }
        }
    }

    /// The size of the tensors whose names pass the `filter`.
    pub fn bytes_of(&self, filter: impl Fn(&str) -> bool) -> usize {
        self.tensors.iter().filter(|(name, _)| filter(name)).map(|(_, tensor)| tensor.bytes.len()).sum()
    }
}

fn zeros(wanted: &Wanted, kind_of: impl Fn(&str, usize) -> Kind) -> Tensors {
    let (mut places, mut end) = (Vec::new(), 0usize);
    for (name, (shape, is_matrix)) in wanted {
        let kind = if *is_matrix { kind_of(name, shape[shape.len() - 1]) } else { Kind::Float(FloatType::F32) };
        let start = end.next_multiple_of(ALIGNMENT);
        end = start + kind.bytes(shape).unwrap_or_else(|| panic!("{name} of {shape:?} cannot be {kind}"));
        places.push((name, kind, shape, start..end));
    }
    let file = Bytes::new(MmapOptions::new().len(end).no_reserve_swap().map_anon().unwrap().make_read_only().unwrap());
    let mut tensors = Tensors::new();
    for (name, kind, shape, range) in places {
        tensors.insert(name.clone(), Tensor { kind, shape: shape.clone(), bytes: file.part(range).unwrap() });
    }
    tensors
}
