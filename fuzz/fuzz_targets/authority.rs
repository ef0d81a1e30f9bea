//! The authority filter never panics, and passes on what an independent HPACK decoder reads, less the authority.
#![no_main]

use bytes::BytesMut;
use loona_hpack::Decoder;
use tidegate::server::http2::authority::{AuthorityFilter, MAX_BLOCK_BYTES, Step};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 4;

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&size, data)) = data.split_first() else { return };
    let size = usize::from(size) + 1;
    any_bytes_give_one_result_however_they_arrive(data, size);
    valid_blocks_keep_their_fields(data, size);
});

fn any_bytes_give_one_result_however_they_arrive(frames: &[u8], read_size: usize) {
    let input = [PREFACE, frames].concat();
    for always in [false, true] {
        let (output, last_step) = filter(&input, input.len(), always);
        assert_eq!(filter(&input, read_size, always), (output.clone(), last_step));
        assert!(last_step != Step::Finished || (output == input && !always));
    }
}

/// Reads `data` as header blocks, each after its length, and sends each in frames of `frame_size`.
fn valid_blocks_keep_their_fields(mut data: &[u8], frame_size: usize) {
    let (mut input, mut expected, mut decoder) = (PREFACE.to_vec(), Vec::new(), Decoder::new());
    decoder.set_max_allowed_table_size(4096);
    while let Some(block) = data.split_off_first().and_then(|&length| data.split_off(..usize::from(length).max(1)))
        && let Ok(mut fields) = decoder.decode(block)
    {
        let fragments = Vec::from_iter(block.chunks(frame_size.max(16)));
        for (index, fragment) in fragments.iter().enumerate() {
            let kind = if index == 0 { HEADERS } else { CONTINUATION };
            let flags = if index + 1 == fragments.len() { END_HEADERS } else { 0 };
            input.extend([0, 0, fragment.len() as u8, kind, flags, 0, 0, 0, 1].iter().chain(*fragment));
        }
        fields.retain(|(name, _)| name != b":authority");
        if fields.iter().map(|(name, value)| name.len() + value.len() + 8).sum::<usize>() > MAX_BLOCK_BYTES {
            return;
        }
        expected.push(fields);
    }
    let (output, last_step) = filter(&input, input.len(), true);
    assert_eq!((blocks(&output[PREFACE.len()..]), last_step), (expected, Step::NeedsInput));
}

/// What h2 would read, and the step at which the filter stopped.
fn filter(input: &[u8], read_size: usize, always: bool) -> (Vec<u8>, Step) {
    let (mut filter, mut unread, mut output) = (AuthorityFilter::new(always), BytesMut::new(), BytesMut::new());
    let mut reads = input.chunks(read_size);
    loop {
        match filter.step(&mut unread, &mut output) {
            Step::Advanced => {}
            Step::NeedsInput if reads.len() > 0 => unread.extend(reads.next().unwrap()),
            Step::Finished => {
                return (output.iter().chain(&unread).chain(reads.flatten()).copied().collect(), Step::Finished);
            }
            last => return (output.to_vec(), last),
        }
    }
}

fn blocks(mut frames: &[u8]) -> Vec<Fields> {
    let (mut blocks, mut block) = (Vec::new(), Vec::new());
    while let Some(header) = frames.split_off(..9) {
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize;
        assert!(length <= 16_384 && header[3] == if block.is_empty() { HEADERS } else { CONTINUATION });
        block.extend(frames.split_off(..length).unwrap());
        if header[4] & END_HEADERS != 0 {
            blocks.push(Decoder::new().decode(&std::mem::take(&mut block)).unwrap());
        }
    }
    blocks
}
