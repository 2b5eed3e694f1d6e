/* Stands in for a second OpenMP runtime, such as libiomp5: it counts parallel regions. */
int regions;

void GOMP_parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags) {
    (void)threads, (void)flags;
    regions++;
    function(data);
}
