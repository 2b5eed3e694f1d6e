#ifndef SW_CHECKSUM_H
#define SW_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* Never 0, which marks a page that was never written. The value depends on the processor, so it
 * is for swap space only and must not be stored. */
uint32_t sw_checksum(const void *data, size_t size);

/* What sw_checksum uses on processors without a CRC32C instruction. */
uint32_t sw_checksum_portable(const void *data, size_t size);

#endif
