use super::*;

#[test]
fn the_built_in_profile_is_an_h100_s_and_has_every_parameter() {
    let mut unmatched = Vec::new();
    BUILT_IN.file.shared(Parameters::zeroed(), &mut unmatched);
    assert_eq!(unmatched, [""; 0]);
    assert!(BUILT_IN.file.device.name.contains("H100"), "other cards' memory is scaled from that");
}
