//! Reads a picture's file: its header, and its pixels as a person would see them.

use std::fmt;
use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use image::codecs::gif::GifDecoder;
use image::codecs::png::PngDecoder;
use image::codecs::webp::WebPDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, Limits, RgbImage, RgbaImage};
use sconce_protocol::{Code, Diagnostic};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::format::{Format, Kind, kind};

/// The largest file that is read as a picture, in bytes.
pub const MAX_BYTES: usize = 50_000_000;
/// The most pixels that a picture may have.
pub const MAX_PIXELS: u64 = 100_000_000;
/// The longest side that a picture may have, in pixels. It is JPEG's and GIF's own limit.
pub const MAX_SIDE: u32 = 65_535;
/// The most pictures that one message may carry.
pub const MAX_PICTURES: usize = 32;

/// What a picture's header says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The format of the file.
    pub format: Format,
    /// The width in pixels, once the picture is turned as its EXIF data says.
    pub width: u32,
    /// The height, likewise.
    pub height: u32,
    /// Whether the file is an animation, of which [`decode`] gives the first frame.
    pub animated: bool,
}

/// Reads a picture's header, and refuses a file that is of no readable format or is past a limit. It decodes no pixel,
/// so only [`decode`] finds damage after the header.
///
/// The diagnostic's subject is `picture`. A caller that knows the file's name should put it there.
pub fn probe(bytes: &[u8]) -> Result<Header, Diagnostic> {
    Ok(open(bytes)?.header)
}

/// Decodes a picture to 8-bit RGB, turned as its EXIF data says, and with transparency blended onto white. It refuses
/// what [`probe`] refuses, and a file that is damaged or cut short.
pub fn decode(bytes: &[u8]) -> Result<RgbImage, Diagnostic> {
    let Opened { header, orientation, read_pixels } = open(bytes)?;
    let mut image = unless_damaged(header.format, read_pixels)?;
    if image.color().has_alpha() {
        image = onto_white(image.into_rgba8()).into();
    }
    let mut image = DynamicImage::from(image.into_rgb8());
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// A file whose header has been read and is within the limits.
struct Opened<'a> {
    header: Header,
    orientation: Orientation,
    read_pixels: ReadPixels<'a>,
}

fn open(bytes: &[u8]) -> Result<Opened<'_>, Diagnostic> {
    let format = readable_format(bytes)?;
    if bytes.len() > MAX_BYTES {
        let (size, most) = (bytes.len().div_ceil(1_000_000), MAX_BYTES / 1_000_000);
        return Err(too_large(format!("The file takes {size} MB, and a picture may take {most} MB.")));
    }
    let Unread { size: (mut width, mut height), exif, animated, read_pixels } =
        unless_damaged(format, || read_header(format, bytes))?;
    // Some programs copy the prefix of JPEG's EXIF segment into a WebP or a PNG.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif))
        .unwrap_or(Orientation::NoTransforms);
    // EXIF's orientations from 5 on swap the sides.
    if orientation.to_exif() >= 5 {
        (width, height) = (height, width);
    }
    if width == 0 || height == 0 {
        return Err(damaged(format, format!("its header says that it has {width}×{height} pixels")));
    }
    if u64::from(width) * u64::from(height) > MAX_PIXELS || width.max(height) > MAX_SIDE {
        let most = MAX_PIXELS / 1_000_000;
        return Err(too_large(format!(
            "The picture has {width}×{height} pixels. A picture may have {most} million, and {MAX_SIDE} on a side."
        )));
    }
    Ok(Opened { header: Header { format, width, height, animated }, orientation, read_pixels })
}

fn readable_format(bytes: &[u8]) -> Result<Format, Diagnostic> {
    let message = match kind(bytes) {
        Some(Kind::Readable(format)) => return Ok(format),
        Some(Kind::Unreadable(name)) => format!("The picture is in the {name} format, which sconce cannot read."),
        None if bytes.is_empty() => "The file is empty.".to_owned(),
        None => "The file is not a PNG, JPEG, WebP or GIF picture.".to_owned(),
    };
    Err(Diagnostic::new(Code::PictureUnsupported, "picture", message, "Save the picture as a PNG or a JPEG."))
}

/// A file as its format's decoder first sees it.
struct Unread<'a> {
    /// The width and the height, as stored.
    size: (u32, u32),
    exif: Vec<u8>,
    animated: bool,
    read_pixels: ReadPixels<'a>,
}

type ReadPixels<'a> = Box<dyn FnOnce() -> Result<DynamicImage, Fault> + 'a>;
type Fault = Box<dyn std::error::Error>;

impl<'a> Unread<'a> {
    fn new(animated: bool, mut decoder: impl ImageDecoder + 'a) -> Self {
        Self {
            size: decoder.dimensions(),
            // Unreadable EXIF data turns nothing.
            exif: decoder.exif_metadata().ok().flatten().unwrap_or_default(),
            animated,
            read_pixels: Box::new(|| Ok(DynamicImage::from_decoder(decoder)?)),
        }
    }
}

fn read_header(format: Format, bytes: &[u8]) -> Result<Unread<'_>, Fault> {
    let reader = Cursor::new(bytes);
    // These limits bound what a decoder allocates besides the pixels, as for a compressed colour profile.
    let limits = Limits::default();
    Ok(match format {
        Format::Png => {
            let decoder = PngDecoder::with_limits(reader, limits)?;
            Unread::new(decoder.is_apng()?, decoder)
        }
        Format::Jpeg => read_jpeg_header(bytes)?,
        Format::WebP => {
            // The decoder makes up the pixels of a lossy file's missing end.
            let promised = bytes[4..].first_chunk().map_or(0, |&size| u64::from(u32::from_le_bytes(size)) + 8);
            if promised > bytes.len() as u64 {
                return Err(format!("it has {} of its {promised} bytes", bytes.len()).into());
            }
            let decoder = WebPDecoder::new(reader)?;
            Unread::new(decoder.has_animation(), decoder)
        }
        Format::Gif => {
            let mut decoder = GifDecoder::new(reader)?;
            decoder.set_limits(limits)?;
            Unread::new(gif_has_second_frame(bytes), decoder)
        }
    })
}

fn gif_has_second_frame(bytes: &[u8]) -> bool {
    let mut options = gif::DecodeOptions::new();
    options.skip_frame_decoding(true);
    options.read_info(bytes).is_ok_and(|mut file| (0..2).all(|_| matches!(file.next_frame_info(), Ok(Some(_)))))
}

/// The `image` crate runs this decoder leniently, which fills in grey for what is damaged or cut off.
fn read_jpeg_header(bytes: &[u8]) -> Result<Unread<'_>, Fault> {
    let options = DecoderOptions::default()
        .set_max_width(MAX_SIDE as usize)
        .set_max_height(MAX_SIDE as usize)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    // Stray bytes between the headers are common, and harm no pixel.
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers()?;
    decoder.set_options(options.set_strict_mode(true));
    let (width, height) = decoder.dimensions().ok_or("it has no size")?;
    let size = (width as u32, height as u32);
    let exif = decoder.exif().map(|exif| exif.to_vec()).unwrap_or_default();
    let read_pixels = move || {
        let image = RgbImage::from_raw(size.0, size.1, decoder.decode()?);
        Ok(image.ok_or("it has fewer pixels than its header says")?.into())
    };
    Ok(Unread { size, exif, animated: false, read_pixels: Box::new(read_pixels) })
}

/// Blends with the rounding of Pillow's `alpha_composite`, which is to the nearest value.
fn onto_white(image: RgbaImage) -> RgbImage {
    let mut blended = RgbImage::new(image.width(), image.height());
    for (to, from) in blended.pixels_mut().zip(image.pixels()) {
        let [red, green, blue, alpha] = from.0.map(u32::from);
        to.0 = [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    blended
}

/// Runs a decoder on an untrusted file. Its error, or its panic, means that the file is damaged.
fn unless_damaged<T>(format: Format, read: impl FnOnce() -> Result<T, Fault>) -> Result<T, Diagnostic> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(result) => result.map_err(|error| damaged(format, error)),
        Err(_) => Err(damaged(format, "its decoder failed")),
    }
}

fn damaged(format: Format, reason: impl fmt::Display) -> Diagnostic {
    let reason = reason.to_string();
    let reason = reason.trim().trim_end_matches('.').replace(char::is_control, " ");
    let message = format!("The {format} file is damaged or cut short: {reason}.");
    Diagnostic::new(Code::PictureDamaged, "picture", message, "Copy or save the picture again.")
}

fn too_large(message: String) -> Diagnostic {
    Diagnostic::new(Code::PictureTooLarge, "picture", message, "Crop the picture, or save it at a smaller size.")
}
