//! Picture files and their views, against what Pillow and each family's own processor make of them.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{ImageFormat, RgbImage};
use sconce_engine::picture::{self, MAX_BYTES};
use sconce_engine::protocol::Code;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::pictures::{seeing, showing};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/picture_files")
}

pub fn file(name: &str) -> Vec<u8> {
    fs::read(folder().join(name)).unwrap()
}

/// The names of the files that can be read.
fn readable() -> Vec<String> {
    let names = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter_map(|name| Some(name.strip_suffix(".seen.png")?.to_owned())).collect();
    names.sort();
    assert!(names.len() > 20);
    names
}

/// A PNG of the pattern in `picture_files.py`. Each `shift` gives another picture.
pub fn patterned(width: u32, height: u32, shift: u32) -> Vec<u8> {
    let pixel =
        |x: u32, y: u32| [0, 1, 2].map(|channel: u32| (x / 3 * 7 + y / 2 * 13 + channel + shift).pow(2) as u8).into();
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_fn(width, height, pixel).write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// The start of a PNG of this size, without its pixels.
pub fn png_header(width: u32, height: u32) -> Vec<u8> {
    let mut file = patterned(1, 1, 0);
    file[16..24].copy_from_slice(&[width.to_be_bytes(), height.to_be_bytes()].concat());
    let sum = crc32fast::hash(&file[12..29]);
    file[29..33].copy_from_slice(&sum.to_be_bytes());
    file
}

#[test]
fn every_form_of_file_gives_the_pixels_that_pillow_shows() {
    for name in readable() {
        let (bytes, seen) = (file(&name), image::load_from_memory(&file(&format!("{name}.seen.png"))).unwrap());
        let (header, image) = (picture::probe(&bytes).unwrap(), picture::decode(&bytes).unwrap());
        assert!(picture::sniff(&bytes[..64]) && name.ends_with(header.format.extension()), "{name}");
        assert_eq!([(header.width, header.height), image.dimensions()], [(seen.width(), seen.height()); 2], "{name}");
        assert_eq!(header.animated, name.starts_with("animated"), "{name}");
        // Lossy formats leave the rounding and the upsampling of colours to the decoder.
        let bound = if name.ends_with(".jpg") || name.starts_with("lossy") { 4 } else { 0 };
        let error = image.iter().zip(seen.as_bytes()).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        assert!(error <= bound, "{name} is off by {error}");
    }
}

#[test]
fn what_programs_add_to_a_file_changes_nothing() {
    let jpeg = file("turned-6.jpg");
    let second_marker = 4 + usize::from(jpeg[5]);
    let with_stray_bytes = [&jpeg[..second_marker], &[1; 9], &jpeg[second_marker..]].concat();
    // A phone's motion photo has a video after the picture.
    for changed in [with_stray_bytes, [&jpeg[..], b"\0\0\0\x18ftypmp42", &jpeg].concat()] {
        assert!(picture::decode(&changed).unwrap() == picture::decode(&jpeg).unwrap());
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    let heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic".to_vec();
    let others = ["AVIF", "BMP", "TIFF"].map(|name| (name, file(&format!("unreadable.{}", name.to_lowercase()))));
    for (name, bytes) in others.into_iter().chain([("HEIC", heic)]) {
        let refusal = picture::probe(&bytes).unwrap_err();
        assert!(picture::sniff(&bytes) && refusal.code == Code::PictureUnsupported && refusal.message.contains(name));
    }
    for text in [&b""[..], b"BMW is a maker of cars.", b"GIF89a is a format.\n", b"\0\0\0\x14ftypisom\0\0\0\0mp41"] {
        assert!(!picture::sniff(text));
        assert_eq!(picture::decode(text).unwrap_err().code, Code::PictureUnsupported);
    }
}

#[test]
fn a_picture_past_a_limit_is_refused_from_its_header() {
    assert!(picture::probe(&png_header(10_000, 10_000)).is_ok());
    let mut long = file("rgb.png");
    long.resize(MAX_BYTES + 1, 0);
    for (bytes, words) in [(png_header(10_001, 10_000), "10001×10000"), (png_header(65_536, 1), "65535"), (long, "MB")]
    {
        for refusal in [picture::probe(&bytes).unwrap_err(), picture::decode(&bytes).unwrap_err()] {
            assert!(refusal.code == Code::PictureTooLarge && refusal.message.contains(words), "{refusal}");
        }
    }
}

#[test]
fn a_cut_file_is_refused_unless_every_pixel_is_there() {
    for name in readable() {
        let bytes = file(&name);
        let whole = picture::decode(&bytes).unwrap();
        for length in 32..bytes.len() {
            match picture::decode(&bytes[..length]) {
                Ok(image) => assert!(image == whole, "{name} cut to {length} of {} bytes", bytes.len()),
                Err(refusal) => assert_eq!(refusal.code, Code::PictureDamaged, "{name} cut to {length}"),
            }
        }
    }
}

#[test]
fn any_change_to_a_file_gives_a_refusal_or_a_picture_of_the_size_in_its_header() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in readable() {
        let original = file(&name);
        for _ in 0..150 {
            let mut bytes = original.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                match random.u8(..4) {
                    0 => bytes[at] ^= 1 << random.u8(..8),
                    1 => bytes[at] = [0, 0xff, random.u8(..)][random.usize(..3)],
                    2 => bytes.insert(at, random.u8(..)),
                    _ => _ = bytes.remove(at),
                }
            }
            // A changed size can be within the limits, and still take seconds.
            let header = picture::probe(&bytes);
            if header.as_ref().is_ok_and(|header| header.width * header.height > 1 << 18) {
                continue;
            }
            match picture::decode(&bytes) {
                Ok(image) => assert_eq!(header.map(|it| (it.width, it.height)), Ok(image.dimensions()), "{name}"),
                Err(refusal) => {
                    assert!(refusal.is_error() && !refusal.message.contains(char::is_control), "{refusal}");
                    assert!(!refusal.message.contains("its decoder failed"), "{name}: {bytes:?}");
                }
            }
        }
    }
}

#[test]
fn pictures_of_many_sizes_give_the_ids_and_pixels_of_each_familys_processor() {
    #[derive(serde::Deserialize)]
    struct Processor {
        case: String,
        settings: Map<String, Value>,
        pictures: Vec<(u32, u32, String)>,
    }
    for Processor { case, settings, pictures } in serde_json::from_slice::<Vec<_>>(&file("sizes.json")).unwrap() {
        let files = seeing(&case);
        for (key, value) in &settings {
            files.set("preprocessor_config.json", key, value.clone());
        }
        let lowest = if case.starts_with("gemma4") { 0.0 } else { -1.0 };
        let byte = |pixel: &f32| ((pixel - lowest) / (1.0 - lowest) * 255.0).round() as u8;
        for (width, height, expected) in pictures {
            let bytes = patterned(width, height, 0);
            let run = files.prompt(&[showing(&[&bytes], "Hi")], Default::default());
            let mut digest = Sha256::new_with_prefix(format!("{:?}", run.prompt().1));
            for view in picture::views(&files.path, &bytes).unwrap() {
                digest.update(format!("{}x{}", view.width, view.height));
                digest.update(view.pixels.iter().map(byte).collect::<Vec<_>>());
            }
            let found: String = digest.finalize()[..6].iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(found, expected, "{case} with {settings:?} on {width}×{height}");
        }
    }
}
