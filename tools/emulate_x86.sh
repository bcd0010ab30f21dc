#!/usr/bin/env bash
# Run a Linux test program on a Sapphire Rapids that Bochs emulates, for the AVX-VNNI and AVX-512 kernels:
#
#   CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=$PWD/tools/emulate_x86.sh \
#     cargo test -p sconce-engine --lib -- backend::tests --skip on_shaders
#
# Needs xorriso, cpio, and Debian 13's bochs, bochs-term, seabios, vgabios, isolinux, syslinux-common, busybox-static
# and, from its backports, linux-image-cloud-amd64. Set ROOT if Debian's are unpacked in a folder, not installed.
set -euo pipefail
root=${ROOT:-}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{disc,files/bin}

cp "$1" "$work/files/program"
cp "$root/usr/bin/busybox" "$work/files/bin"
ldd "$1" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory "$work/files"
shift
cat > "$work/files/init" <<END
#!/bin/busybox sh
SCONCE_TEST_SETS=avx-vnni,avx512 /program ${*@Q}
echo "status \$?"
/bin/busybox sleep 1
/bin/busybox reboot -f
END
chmod +x "$work/files/init"

cd "$work"
(cd files && find . | cpio --quiet --create --format newc) > disc/initrd
cp "$(find "$root/boot" "$root/usr/lib/modules" -path '*-cloud-amd64*' -name 'vmlinuz*' | sort --version-sort | tail -1)" disc/linux
cp "$root"/usr/lib/{ISOLINUX/isolinux.bin,syslinux/modules/bios/ldlinux.c32} disc
# Bochs offers only a part of AMX's state, on which newer kernels crash.
echo 'default linux initrd=initrd console=ttyS0,115200 loglevel=3 panic=-1 reboot=t' \
  'clearcpuid=amx_tile acpi=off nolapic nokaslr clocksource=jiffies tsc_early_khz=50000 mitigations=off cryptomgr.notests' > disc/isolinux.cfg
xorriso -as mkisofs -quiet -b isolinux.bin -no-emul-boot -boot-info-table -o disc.iso disc 2> /dev/null
cat > bochsrc <<END
cpu: model=sapphire_rapids, ips=50000000, reset_on_triple_fault=0
megs: 1024
romimage: file=$root/usr/share/seabios/bios.bin
vgaromimage: file=$root/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
log: log
panic: action=fatal
END

libraries=$root/usr/lib/x86_64-linux-gnu
touch console
TERM=vt100 LTDL_LIBRARY_PATH=$libraries/bochs/plugins "$libraries/ld-linux-x86-64.so.2" \
  --library-path "$libraries:$libraries/pulseaudio" "$root/usr/bin/bochs-bin" -q -f bochsrc < /dev/null &> screen &
tail --follow --lines +1 --pid $! console
grep --quiet '^status 0' console || { tail screen log; exit 1; }
